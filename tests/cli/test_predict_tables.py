"""What `trioflow predict` reads and writes."""

import csv
import datetime
import gzip
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices.dtypes import FLOAT32, INT64, STRING
from scheduler.cli.command import execute
from scheduler.cli.scoring import output
from scheduler.cli.tables import delimited, json_lines
from scheduler.cli.tables.examples import examples_of, feature_entries
from scheduler.cli.tables.reading import read_ahead
from scheduler.cli.tables.source import Chunk
from scheduler.cli.tables.texts import json_texts
from scheduler.formats.examples.reading import read_example
from tests.cli.tables import ROWS, echo, model_of, parser, read_lines, write, write_records

BOTH = echo(x=("float32", ROWS), s=(STRING, ROWS))
VECTORS = echo(v=("float32", (None, 2)))
TEXTS = echo(s=(STRING, ROWS))
EXAMPLES = model_of(parser, examples=(STRING, ROWS))
CSV = 'id,x,s\n00042,1.5,"a,b"\n00043,-2,café\n'
COLUMNS = {"id": ["00042", "00043"], "x": [1.5, -2], "s": ["a,b", "café"]}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
ANSWERS = [{"id": row["id"], "s_out": row["s"], "x_out": row["x"]} for row in RECORDS]
SEMICOLONS = "id;x;s\n00042;1,5;a,b\n00043;-2;café\n"


def test_every_format_gives_the_same_answers(predicts):
    write("t.csv", CSV)
    write("t.tsv", SEMICOLONS.replace(";", "\t").replace("1,5", "1.5"))
    write("t.jsonl", "\n\n".join(map(json.dumps, RECORDS)))
    Path("t.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    pq.write_table(pa.table(COLUMNS), "t.parquet", row_group_size=1)
    np.savez_compressed("t.npz", **COLUMNS)
    write_records("t.tfrecord", [row | {"x": float(row["x"])} for row in RECORDS])
    for name in sorted(Path().glob("t.*")):
        assert predicts(BOTH, name, "--keep", "id") == ANSWERS, name


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        (CSV, "utf-8-sig", ()),
        (CSV, "utf-16", ("--encoding", "utf-16")),
        (CSV, "cp1252", ("--encoding", "cp1252")),
        (CSV.replace("\n", "\r\n"), "utf-8", ()),
        (CSV.replace("\n", "\r").rstrip(), "utf-8", ()),
        ("\n" + CSV.replace("\n", "\n\n,,\n  \n"), "utf-8", ()),
        ("Scores for May,,\nx\n\n" + CSV, "utf-8", ()),
        (CSV.replace("id,x,s", " id ,x , s"), "utf-8", ()),
        (CSV.replace("id,x,s", "ID,X,S"), "utf-8", ()),
        (CSV.replace("\n", ",X,S\n"), "utf-8", ()),
        (CSV.replace("\n", ",y,y\n"), "utf-8", ()),
        (SEMICOLONS, "utf-8", ("--decimal", ",")),
        ("sep=:\n" + SEMICOLONS.replace(";", ":").replace("1,5", " 1.5"), "utf-8", ()),
    ],
)
def test_tables_as_people_save_them(predicts, text, encoding, options):
    assert predicts(BOTH, write("t.csv", text, encoding), "--keep", "id", *options) == ANSWERS


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        (CSV, "utf-16", "give --encoding"),
        (CSV, "utf-16-le", "give --encoding"),
        (CSV, "cp1252", "Row 2 of 't.csv', column 's': b'caf\\xe9' is not UTF-8"),
        (SEMICOLONS, "utf-8", "Row 1 of 't.csv', column 'x': '1,5' is not float32. For decimal"),
        ("x;s\n5;a\n1.234;b", "utf-8", "Row 2 of 't.csv', column 'x': '1.234' may be a fraction"),
        ("x,s,x\n1,a,2", "utf-8", "several columns named 'x'"),
        ("x%,s\n1,a", "utf-8", "--column 'x=x%'"),
        (CSV + "Total,-0.5,\n,,\n", "utf-8", "Row 3 of 't.csv': it looks like the total"),
        ("1,a\n2,b", "utf-8", "takes 's', 'x', but the columns of 't.csv' are '1', 'a'"),
        ("x,s\n1,a\n\n2\n", "utf-8", "Row 2 of 't.csv': it has 1 cells, but the header has 2"),
        ('x,s\n1,a\n2,"b\n3,c\n', "utf-8", "Row 2 of 't.csv': a quote is not closed"),
        ('x,s\n1,"Hi" he said\n', "utf-8", "Row 1 of 't.csv': a quote is not closed"),
        ("x,s\n1,a\n,b", "utf-8", "Row 2 of 't.csv', column 'x': it is empty"),
        ("x,s\n1,a\n1e50,b", "utf-8", "Row 2 of 't.csv', column 'x': float32 can't hold 1e+50"),
        ("x,s\n-inf,a\n1e999,b", "utf-8", "Row 2 of 't.csv', column 'x': '1e999' is not float32"),
        ("", "utf-8", "it is empty"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(refuses, text, encoding, words):
    assert words in refuses(BOTH, write("t.csv", text, encoding))


def test_rows_and_their_numbers_survive_the_cuts_between_blocks(predicts, refuses, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 7)
    texts = [f'{n}\n"\n' * (n % 4) for n in range(40)]
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("x", "s"), *enumerate(texts)])
    expected = [{"s_out": text, "x_out": n} for n, text in enumerate(texts)]
    assert predicts(BOTH, "t.csv", "--batch-size", 3) == expected
    write("t.csv", Path("t.csv").read_text() + "many,b\n")
    assert "Row 41 of 't.csv', column 'x'" in refuses(BOTH, "t.csv", "--batch-size", 3)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"x": 1, "s": 5}', "Row 2 of 't.jsonl', column 's'"),
        ('{"x": "one", "s": "a"}', "Row 2 of 't.jsonl', column 'x'"),
        ('{"s": "a"}', "Row 2 of 't.jsonl', column 'x': it has no value"),
        ('{"x": 1, "x": 2, "s": "a"}', "the key 'x' twice"),
        ("[1]", "Row 2 of 't.jsonl': it is not a JSON object"),
        ("null", "Row 2 of 't.jsonl': it is not a JSON object"),
        ('{"x": 1, "s": "a"} {"x": 1, "s": "a"}', "Row 2 of 't.jsonl': it is not valid JSON"),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_bad_json_lines(refuses, monkeypatch, line, words, block_bytes):
    monkeypatch.setattr(json_lines, "CHUNK_BYTES", block_bytes)
    assert words in refuses(BOTH, write("t.jsonl", '{"x": 1, "s": "a"}\n' + line))


def test_json_lines_that_threads_share_keep_their_order_and_text(predicts, monkeypatch):
    monkeypatch.setattr(json_lines, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(json_lines, "_BYTES_FOR_A_THREAD", 1)
    rows = [{"x": n, "s": "𝄞" * (200 if n % 97 == 0 else n % 5)} for n in range(2000)]
    write("t.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    assert predicts(BOTH, "t.jsonl") == [{"x_out": row["x"], "s_out": row["s"]} for row in rows]


@given(st.lists(st.none() | st.text(st.characters(max_codepoint=0x80), max_size=3), max_size=3))
def test_text_is_spelled_as_pythons_json_spells_it(texts):
    column = pa.array(["\n", *texts], pa.string()).slice(1)
    assert json_texts(column).to_pylist() == [*map(json.dumps, texts)]


def test_reading_ahead_is_bounded_and_a_failure_comes_in_its_turn():
    read = []

    def chunks():
        for n in range(20):
            read.append(n)
            yield Chunk(n, 0)
        raise ValueError("damaged")

    ahead = read_ahead(chunks())
    for n in range(20):
        assert next(ahead).rows == n
        assert len(read) <= n + 3
    with pytest.raises(ValueError, match="damaged"):
        next(ahead)


def test_a_cell_that_cannot_be_written_is_named_among_many_pieces(capfd, monkeypatch):
    monkeypatch.setattr(output, "MAX_BATCHES_HELD", 2)
    with scheduler.open_blocking_runtime() as runtime:
        runtime.save(scheduler.function(lambda x: x + 1), "model", x=scheduler.Spec("int64", ROWS))
    write("t.csv", "id,x\n" + "a,1\n" * 50 + "=b,1\n" + "a,1\n" * 50)
    line = "predict model --input t.csv --output out.csv --keep id --batch-size 3"
    assert execute(line.split()) == 1
    assert "Row 51 of 't.csv', column 'id'" in capfd.readouterr().err
    assert not Path("out.csv").exists()


def test_integers_are_exact(predicts, refuses):
    model = echo(n=("int64", ROWS))
    rows = predicts(model, write("t.csv", f"n\n{2**63 - 1}\n+5\n-3.0\n007"))
    assert [row["n_out"] for row in rows] == [2**63 - 1, 5, -3, 7]
    for bad in ("1.5", "1.2E+11", str(2**63), "0xFFFFFFFFFFFFFFFF", " 0X10"):
        assert "Row 2 of 't.csv', column 'n'" in refuses(model, write("t.csv", f"n\n1\n{bad}"))


def test_a_vector_is_a_list_or_several_columns(predicts, refuses):
    np.save("t.npy", np.asfortranarray(np.array([[1, 2], [3, 4]], ">i4")))
    for source, *options in (
        ["t.npy"],
        [write("a.csv", 'v\n"[1, 2]"\n"[3, 4.0]"')],
        [write("b.csv", "v_1,v_0\n2,1\n4,3")],
        [write("e.csv", "V_0,V_1\n1,2\n3,4")],
        [write("c.csv", "a,b\n2,1\n4,3"), "--column", "v=b,a"],
        [write("d.jsonl", '{"v": [1, 2]}\n{"v": [3, 4.0]}')],
    ):
        assert predicts(VECTORS, source, *options) == [{"v_out": [1, 2]}, {"v_out": [3, 4]}]
    message = refuses(VECTORS, write("t.jsonl", '{"v": [1, 2]}\n{"v": [3]}'))
    assert "Row 2 of 't.jsonl', column 'v': it has the shape [1]" in message


def test_a_folder_has_a_row_for_each_file(predicts, refuses):
    Path("files/b").mkdir(parents=True)
    for name, data in {"a.jpg": b"\xff", "b/c.jpg": b"c", ".DS_Store": b""}.items():
        Path("files", name).write_bytes(data)
    expected = [{"path": "a.jpg", "s_out": "\udcff"}, {"path": "b/c.jpg", "s_out": "c"}]
    assert predicts(TEXTS, "files") == expected
    assert "is not UTF-8 text" in refuses(TEXTS, "files", output="out.csv")
    numbers = model_of(lambda g, s: {"y": g.StringToNumber(s)}, s=(STRING, ROWS))
    assert "Row 1 ('a.jpg') of 'files'" in refuses(numbers, "files")
    assert "inside the --input" in refuses(TEXTS, "files", output="files/out.csv", status=2)


def test_columns_become_examples_with_the_parsers_dtypes(predicts):
    rows = [{"age": 3, "count": -1, "tags": ["a", "b"]}, {"age": 4.5, "tags": ["007"]}]
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet")
    for source in (
        "t.parquet",
        write("t.csv", 'age,count,tags\n3,-1,"[""a"", ""b""]"\n4.5,,007'),
        write("t.jsonl", "\n".join(map(json.dumps, rows))),
        write_records("t.tfrecord", [row | {"age": float(row["age"])} for row in rows]),
    ):
        expected = [{"a": 3, "c": -1, "t": "a|b|"}, {"a": 4.5, "c": 7, "t": "007||"}]
        assert predicts(EXAMPLES, source) == expected


def test_a_feature_without_a_column(refuses, command_for, capfd):
    assert "The model takes 'age', but" in refuses(EXAMPLES, write("t.csv", "count,tags\n1,a"))
    assert "--column 'count=count_'" in refuses(EXAMPLES, write("t.csv", "age,count_\n1,2"))
    message = refuses(EXAMPLES, write("t.csv", "age,count\n1,2\n,3"))
    assert "Row 2 of 't.csv', column 'age': it has no value" in message
    assert execute(command_for(EXAMPLES, write("t.csv", "age,tags\n1,a"))) == 0
    assert "No column is named 'count'" in capfd.readouterr().err
    assert read_lines() == [{"a": 1, "c": 7, "t": "a||"}]


def test_examples_are_those_that_protobuf_makes():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 40, 50)
    values = {
        "i": rng.integers(-(2**63), 2**63, counts.sum()) >> rng.integers(64, size=counts.sum()),
        "f": rng.random(counts.sum(), FLOAT32),
        "s": pa.array([rng.bytes(n) for n in rng.integers(0, 999, counts.sum())]),
    }
    dtypes = {"i": INT64, "f": FLOAT32, "s": STRING}
    made = examples_of(feature_entries(k, dtypes[k], values[k], counts) for k in values)
    for example, end, count in zip(made, counts.cumsum(), counts, strict=True):
        row = {key: x[end - count : end].tolist() for key, x in values.items()}
        assert read_example(example) == row
        assert not count or example == scheduler.make_examples([row])[0]


@pytest.mark.parametrize("name", ["t.parquet", "t.npy", "t.npz", "t.tfrecord", "t.csv.gz"])
def test_a_truncated_file_is_refused(refuses, name):
    pq.write_table(pa.table({"s": ["a"] * 9}), "t.parquet")
    np.save("t.npy", ["a"] * 9)
    np.savez("t.npz", s=["a"] * 9)
    write_records("t.tfrecord", [{"a": 1}] * 9)
    Path("t.csv.gz").write_bytes(gzip.compress(b"s\na\nb\n"))
    Path(name).write_bytes(Path(name).read_bytes()[:-9])
    assert repr(name) in refuses(TEXTS, name)


def test_kept_json_is_unchanged(predicts, monkeypatch):
    kept = ["2020-01-01", 2**70, None, {"a": [1, "b"]}, 1.5, True, [[1], []], "\udcff"]
    kept += ["a", "\udcff", "a\0", 0.5, 2**53 + 1, 1, 2**63, [0.5], [2**53 + 1], [1], [None]]
    kept += random.Random(0).choices(kept, k=150)  # Each block is read with the last one's types.
    write("t.jsonl", "\n".join(json.dumps({"k": value, "s": ""}) for value in kept))
    for size in (1, 1000):
        monkeypatch.setattr(json_lines, "CHUNK_BYTES", size)
        assert [row["k"] for row in predicts(TEXTS, "t.jsonl", "--keep", "k")] == kept


@pytest.mark.parametrize(
    ("kept", "kind"),
    [
        ([None, None, 5, None], pa.int64()),
        ([1, 2.5, 3], pa.float64()),
        ([[], [None], ["007"]], pa.list_(pa.string())),
        ([True, None, 5], pa.json_()),
        ([1, True], pa.json_()),
        ([[1], ["007"]], pa.json_()),
        (["7", 7, {"a": 1}], pa.json_()),
        ([2**53 + 1, 0.5], pa.json_()),
        ([0.5, 2**53 + 1], pa.json_()),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_a_parquet_column_holds_all_its_rows_wherever_their_type_changes(
    command_for, succeeds, monkeypatch, kept, kind, block_bytes
):
    monkeypatch.setattr(json_lines, "CHUNK_BYTES", block_bytes)
    write("t.jsonl", "\n".join(json.dumps({"k": k, "s": str(n)}) for n, k in enumerate(kept)))
    succeeds(*command_for(TEXTS, "t.jsonl", "--keep", "k", "--batch-size", 1, output="o.parquet"))
    table = pq.read_table("o.parquet")
    values = table["k"].to_pylist()
    assert (table["k"].type, table["s_out"].to_pylist()) == (kind, [*map(str, range(len(kept)))])
    if kind == pa.json_():
        assert values == [None if k is None else json.dumps(k) for k in kept]
    else:
        assert values == kept


def test_a_late_string_that_is_not_text_makes_its_column_binary(command_for, succeeds, monkeypatch):
    monkeypatch.setattr(output, "MAX_BATCHES_HELD", 1)
    pq.write_table(pa.table({"s": [b"a", b"\xff", b"b"]}), "t.parquet")
    succeeds(*command_for(TEXTS, "t.parquet", "--batch-size", 1, output="o.parquet"))
    assert pq.read_table("o.parquet")["s_out"].to_pylist() == [b"a", b"\xff", b"b"]


def test_row_groups_may_have_dictionaries_of_their_own(command_for, succeeds):
    texts = [str(n) for n in range(200)]
    schema = pa.schema({"s": pa.dictionary(pa.int8(), pa.string())})
    with pq.ParquetWriter("t.parquet", schema) as writer:
        for some in texts[:100], texts[100:]:
            writer.write_table(pa.table({"s": some}, schema))
    succeeds(*command_for(TEXTS, "t.parquet", "--keep", "s", output="o.parquet"))
    assert pq.read_table("o.parquet").to_pydict() == {"s": texts, "s_out": texts}


def test_kept_json_stays_within_its_line(predicts, refuses):
    def table(*texts):
        pq.write_table(pa.table({"k": pa.array(texts, pa.json_()), "s": ["a"] * 2}), "t.parquet")
        return "t.parquet", "--keep", "k"

    rows = predicts(TEXTS, *table('{\r\n "a": "\\n"\n}', None))
    assert [row["k"] for row in rows] == [{"a": "\n"}, None]
    assert "Row 2 of 't.parquet', column 'k'" in refuses(TEXTS, *table("1", '1, "s_out": "b"'))


def test_unusual_types_are_kept_as_text(command_for, succeeds):
    when = pa.array([{"at": 1}, None], pa.struct({"at": pa.timestamp("ns")}))
    key = pa.array([bytes(15) + b"\1", None], pa.uuid())
    pq.write_table(pa.table({"when": when, "key": key, "s": ["a", "b"]}), "t.parquet")
    succeeds(*command_for(TEXTS, "t.parquet", "--keep", "when,key", output="o.csv"))
    assert [*csv.reader(Path("o.csv").read_text().splitlines())][1:] == [
        ['{"at": "1970-01-01 00:00:00.000000001"}', "00000000-0000-0000-0000-000000000001", "a"],
        ["", "", "b"],
    ]


def test_an_empty_parquet_file_keeps_its_types(command_for, succeeds):
    pq.write_table(pa.schema({"id": pa.int64(), "s": pa.string()}).empty_table(), "t.parquet")
    succeeds(*command_for(TEXTS, "t.parquet", "--keep", "id", output="o.parquet"))
    assert pq.read_table("o.parquet").schema.field("id").type == pa.int64()


def test_a_feature_that_first_comes_late_is_not_said_to_be_absent(predicts, monkeypatch):
    monkeypatch.setattr(json_lines, "CHUNK_BYTES", 1)
    write("t.jsonl", '{"age": 1, "tags": "a"}\n{"age": 2, "tags": "b", "count": 3}')
    assert [row["c"] for row in predicts(EXAMPLES, "t.jsonl")] == [7, 3]


@pytest.mark.parametrize("place", range(1, 9))
def test_a_value_that_is_bad_only_beside_others_is_named(refuses, place):
    rows = [{"x": True if n == place else n, "s": ""} for n in range(9)]
    message = refuses(BOTH, write("t.jsonl", "\n".join(map(json.dumps, rows))))
    assert f"Row {place + 1} of 't.jsonl', column 'x': its value is of another kind" in message


def test_parquet_keeps_its_types(command_for, succeeds):
    kept = {
        "day": [datetime.date(2020, 1, 2), None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "bytes": [b"a", b"b"],
    }
    pq.write_table(table := pa.table(kept | {"s": ["x", "y"]}), "t.parquet")
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        succeeds(*command_for(TEXTS, "t.parquet", "--keep", "day,kind,bytes", output=name))
    assert pq.read_table("out.parquet").equals(table.rename_columns({"s": "s_out"}))
    assert Path("out.csv").read_text().splitlines()[1] == '2020-01-02,"a","a","x"'
    assert read_lines()[1] == {"day": None, "kind": "b", "bytes": "b", "s_out": "y"}


def test_csv_has_a_column_for_each_item_of_a_known_shape(command_for, succeeds):
    model = model_of(lambda g, v: {"known": v, "open": g.Neg(v)}, v=("float32", (None, 2)))
    for rows, written in (("", []), ("007,0.1,nan", ['"007",0.1,nan,"[-0.1, NaN]"'])):
        source = write("t.csv", f"id,v_0,v_1\n{rows}")
        succeeds(*command_for(model, source, "--keep", "id", output="out.csv"))
        header = '"id","known_0","known_1","open"'
        assert Path("out.csv").read_text().splitlines() == [header, *written]


def test_text_stays_text_in_a_spreadsheet(command_for, succeeds, refuses):
    def written(*options):
        succeeds(*command_for(TEXTS, "t.csv", *options, output="out.csv"))
        with Path("out.csv").open() as file:
            return tuple(row[0] for row in csv.reader(file))[1:]

    write("t.csv", "s\n-1.5\n=1+1\n@a\n+b\n")
    assert written() == written("--keep", "s", "--formulas", "escape")
    assert written() == ("-1.5", "'=1+1", "'@a", "'+b")
    assert written("--keep", "s", "--formulas", "keep") == ("-1.5", "=1+1", "@a", "+b")
    message = refuses(TEXTS, "t.csv", "--keep", "s", output="out.csv")
    assert "Row 2 of 't.csv', column 's'" in message and "--formulas" in message
