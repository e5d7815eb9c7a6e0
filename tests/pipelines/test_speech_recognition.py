"""Whisper's time tokens split a window into segments."""

import pytest

from nnkit.pipelines.speech_recognition import split_segments


@pytest.mark.parametrize(
    ("tokens", "segments", "next_start"),
    [
        ([1, 2], [([1, 2], 0, 50)], 50),
        ([100, 1, 110, 112, 2, 130], [([1], 0, 10), ([2], 12, 30)], 50),
        ([100, 1, 110, 112, 2], [([1], 0, 10)], 10),
        ([103, 1, 110, 110], [([1], 3, 10)], 10),
        ([103, 1], [([1], 3, 50)], 50),
        ([], [], 50),
    ],
)
def test_a_broken_segment_is_left_for_the_next_window(tokens, segments, next_start):
    assert split_segments(tokens, 100, 50) == (segments, next_start)


def test_a_decoder_that_ran_out_of_room_goes_on_from_its_last_segment():
    assert split_segments([100, 1, 110], 100, 50, ran_out=True) == ([([1], 0, 10)], 10)
    assert split_segments([100, 1, 110, 112, 2], 100, 50, ran_out=True) == ([([1], 0, 10)], 10)
