from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._cluster.loglines import MAX_LINE_BYTES, Drawing, LineReader, text_of


def stamp(second):
    return f"2026-01-01T00:00:{second:02}"


def served(log, since):
    """As a kubelet answers `sinceTime`."""
    kept = [(second, text) for second, text in log if not since or f"{stamp(second)}Z" >= since]
    return b"".join(f"{stamp(second)}.123456789Z {text}\n".encode() for second, text in kept)


@given(
    seconds=st.lists(st.integers(0, 5), max_size=40).map(sorted),
    cuts=st.lists(st.integers(0, 400), max_size=8),
    chunk=st.integers(1, 100),
)
def test_a_log_that_is_cut_anywhere_is_read_with_no_gap_or_repeat(seconds, cuts, chunk):
    log = [(second, f"line {number}") for number, second in enumerate(seconds)]
    cursor, read = "", []
    for cut in [*cuts, None]:
        reader = LineReader(cursor)
        data = served(log, reader.since)[:cut]
        for start in range(0, len(data), chunk):
            read += map(text_of, reader.feed(data[start : start + chunk]))
        cursor = reader.cursor
    assert read == [text for _, text in log]


def test_a_line_stamped_out_of_order_is_shown_and_does_not_shift_the_cursor():
    log = [(1, "a"), (0, "late"), (1, "b")]
    first = LineReader()
    assert list(map(text_of, first.feed(served(log, None)))) == ["a", "late", "b"]
    second = LineReader(first.cursor)
    assert list(map(text_of, second.feed(served([*log, (1, "c")], second.since)))) == ["c"]


def test_a_progress_bar_leaves_its_last_drawing_however_it_is_chunked():
    data = served([(0, "\x1b[32m1%\r50%\r\x1b[32m100%\x1b[0m\r")], None)
    for size in range(1, len(data)):
        reader = LineReader()
        lines = [
            line for start in range(0, len(data), size) for line in reader.feed(data[start : start + size])
        ]
        assert list(map(text_of, lines)) == ["100%"]


def test_the_kubelets_own_error_is_told_from_a_last_line_without_a_newline():
    reader, error = LineReader(), "unable to retrieve container logs for containerd://4f1c"
    assert list(map(text_of, reader.feed(served([(0, "a")], None) + error.encode()))) == ["a"]
    assert (reader.node_error(), reader.finish()) == (error, [])
    reader.feed(served([(1, "b")], None)[:-1])
    assert (reader.node_error(), list(map(text_of, reader.finish()))) == (None, ["b"])


def test_a_huge_line_is_cut_as_it_comes():
    reader = LineReader()
    for _ in range(200):
        assert reader.feed(b"x" * 65536) == []
    (line,) = reader.finish()
    assert len(line) == MAX_LINE_BYTES + 1
    assert text_of(line) == "x" * MAX_LINE_BYTES + " [line cut]"


def read_in_pieces(connections, chunk):
    """Each connection is a function from `since` to the bytes that it gets before it breaks."""
    cursor, read = "", []
    for connection in connections:
        reader = LineReader(cursor, drawings=True)
        data = connection(reader.since)
        for start in range(0, len(data), chunk):
            read += [
                (type(each) is Drawing, text_of(each)) for each in reader.feed(data[start : start + chunk])
            ]
        cursor = reader.cursor
    return read


@given(
    bars=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=8).map(sorted),
    cuts=st.lists(st.integers(0, 400), max_size=8),
    chunk=st.integers(1, 100),
)
def test_each_drawing_is_given_once_and_in_order_wherever_the_log_is_cut(bars, cuts, chunk):
    drawn = [[f"{number}:{step}" for step in range(steps + 1)] for number, (_, steps) in enumerate(bars)]
    log = [(second, "\r" + "\r".join(each) + "\r") for (second, _), each in zip(bars, drawn, strict=True)]
    read = read_in_pieces([lambda since, cut=cut: served(log, since)[:cut] for cut in [*cuts, None]], chunk)
    assert read == [(text != each[-1], text) for each in drawn for text in each]


def test_the_end_of_a_long_line_is_not_repeated_when_the_log_resumes_within_it():
    first, resumed = served([(0, "1\r2\r3"), (9, "a")], None), b"2\r3\n" + served([(9, "a"), (9, "b")], None)
    assert [text for _, text in read_in_pieces([lambda _: first, lambda _: resumed], 5)] == list("123ab")


def test_a_bar_whose_start_was_rotated_away_is_still_heard():
    first, rotated = served([(0, "1\r2\r3\r4")], None)[:-1], served([(9, "4\r5\r6")], None)[:-1]
    assert [text for _, text in read_in_pieces([lambda _: first, lambda _: rotated], 5)] == list("12345")
