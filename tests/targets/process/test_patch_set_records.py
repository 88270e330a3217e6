"""A scratch region's record is JSON, of which the long members are parsed only when they are read."""

import json

import pytest

from markpatch.targets.process.records import StoredRecord, record_text

RECORD = {"module": ["fe:01", 7], "writes": [["a,\nb:", n] for n in range(5000)], "unwind": 1}


def test_an_iterator_is_written_as_an_array():
    assert record_text(RECORD | {"writes": iter(RECORD["writes"])}) == record_text(RECORD)
    assert record_text({"writes": iter([])}) == b'{"writes":[]}'


def test_any_json_reader_reads_a_record():
    assert json.loads(record_text(RECORD)) == RECORD


@pytest.mark.parametrize("text", [record_text(RECORD), json.dumps(RECORD).encode()], ids=["lines", "one line"])
def test_a_record_reads_as_it_was_written(text):
    assert dict(StoredRecord(text)) == RECORD


def test_damage_in_a_long_member_is_noticed_when_that_is_read():
    record = StoredRecord(record_text(RECORD).replace(b"4000]", b"4000?"))
    assert (record["unwind"], "writes" in record) == (1, True)
    with pytest.raises(ValueError, match="Expecting"):
        record["writes"]


@pytest.mark.parametrize("text", [b"", b"[]", b'{"module":}', b"{\xff}"])
def test_other_damage_is_noticed_at_once(text):
    with pytest.raises(ValueError):
        StoredRecord(text)
