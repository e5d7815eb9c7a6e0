from nnkit.functional.kernels.matmul import Matrix as Matrix  # noqa  # noqa  # MOVED
from nnkit.functional.kernels.matmul import OneOf as OneOf  # MOVED
from nnkit.functional.kernels.matmul import as_array as copied  # noqa  # noqa  # MOVED
from nnkit.functional.kernels.matmul import select_tree as picked  # noqa  # noqa  # MOVED
from nnkit.functional.kernels.matmul import dot as dot  # MOVED
