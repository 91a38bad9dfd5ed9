"""The writers of recommendation files."""

import io

import pyarrow as pa

from arborec.serving.output import write_csv


def test_write_csv_escapes_every_batch_and_warns_once(caplog):
    stream = io.BytesIO()
    write_csv(iter([pa.table({"user": ["@a"], "item": ["=b"], "score": [-1.5]})] * 2), stream)
    assert stream.getvalue() == b"user,item,score\n" + b"'@a,'=b,-1.5\n" * 2
    assert caplog.text.count("leading apostrophe") == 1
