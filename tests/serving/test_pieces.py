"""JSON that is read or written in pieces means what it would mean whole."""

import base64
import json
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from scheduler import Error
from scheduler.serving import json_input, json_output, json_pieces
from scheduler.serving.budget import RequestBudget, ServerBudget

TEXT = st.text(st.sampled_from('a"\\,[]{}: é\n😀u'), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-999, 999) | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=25,
)
PIECES = st.integers(10, 64)


def whole(value):
    if isinstance(value, json_pieces.LargeList):
        return [whole(item) for piece in value.pieces() for item in piece]
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.decode() if isinstance(value, bytes) else value


def parse(text, piece_bytes):
    with patch.object(json_pieces, "PIECE_BYTES", piece_bytes):
        return whole(json_pieces.parse(text))


@given(VALUES, PIECES, st.booleans(), st.sampled_from([None, 0, 9]), st.binary(max_size=3))
def test_any_document_is_read_as_json_reads_it(value, piece_bytes, escapes, indent, after):
    text = json.dumps({"k": value}, ensure_ascii=escapes, indent=indent).encode()
    assert parse(text + after, piece_bytes) == {"k": value}


@given(VALUES, PIECES, st.data())
def test_a_damaged_document_is_refused_or_read_as_json_reads_it(value, piece_bytes, data):
    text = json.dumps({"k": value})
    at = data.draw(st.integers(1, len(text) - 1))
    text = text[:at] + data.draw(st.sampled_from(["", *',[]{}:"\\1 '])) + text[at + 1 :]
    try:
        expected = json.JSONDecoder(parse_float=json_pieces._finite).raw_decode(text)[0]
    except (ValueError, Error):
        with pytest.raises(Error, match="JSON Parse error"):
            parse(text.encode(), piece_bytes)
    else:
        assert parse(text.encode(), piece_bytes) == expected


@given(
    arrays(st.sampled_from(["?", "u1", "i8", "f4"]), array_shapes(min_dims=0, min_side=1)), PIECES
)
def test_a_tensor_comes_back_from_its_pieces(x, piece):
    with patch.object(json_output, "PIECE_ELEMENTS", piece // 8):
        text = b"".join(json_output.as_columns({"y": x}))
    with patch.object(json_pieces, "PIECE_BYTES", piece):
        budget = RequestBudget(ServerBudget(1 << 20))
        y = json_input._tensor(json_pieces.parse(text)["outputs"], x.dtype, budget)
    np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize("string", ['é😀"\\\n'.encode() * 99_999, b"\xff\xfe" * 500_000], ids=len)
def test_a_large_string_comes_back(server, string):
    encoded = {"b64": base64.encodebytes(string).decode()}
    _, answer = server.call("string", [encoded])
    assert answer["outputs"] == [
        {"b64": base64.b64encode(string).decode()} if b"\xff" in string else string.decode()
    ]
    assert server.call("string", answer["outputs"]) == (200, answer)


def test_many_named_rows_come_back_and_a_bad_one_is_named(server):
    row = {"tag": "a", "signal": [1, 2, 3, 4, 5], "sensor": [[1, 2], [3, 4]]}
    rows = [row | {"tag": str(number)} for number in range(9000)]
    path, body = "/v1/models/default:predict", {"signature_name": "named", "instances": rows}
    assert server.ok(path, body) == {"predictions": rows}
    rows[8000] = {"tag": "a"}
    assert "element: 8000 of" in server.rest(path, body)[1]["error"]


def test_rows_of_different_lengths_are_refused_across_pieces(server):
    status, answer = server.call("int32", [[0] * 99_999, [0] * 99_998])
    assert status == 400 and "unexpected size" in answer["error"]
