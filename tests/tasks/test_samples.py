import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekiln.errors import KilnError
from edgekiln.tasks.samples import check_disjoint, media, rows
from edgekiln.tasks.samples.texts import read_samples

TEXTS = ["one, two", "grüße; 日本", 'say "hi"']


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_samples(Path(name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("my file.TXT", "\ufeff" + "\r\n\r\n".join(TEXTS) + " \r\n"),
        ("a.txt", "\r".join(TEXTS)),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"id": 1, "Text": text}) for text in TEXTS)),
        ("a.csv", 'id,text\n1,"one, two"\n2,grüße; 日本\n3,"say ""hi"""'),
        ("a.csv", '\ufeff\r\nID; Text \r\n1;one, two\r\n;\r\n2;"grüße; 日本"\r\n3;"say ""hi"""\r\n'),
        ("a.tsv", 'TEXT\tid\none, two\t1\ngrüße; 日本\t2\nsay "hi"\t3\n'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_samples(name, content):
    assert [sample.text for sample in read(name, content)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "grüße".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", "hello".encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", "sentence\nhello", "`text` column"),
        ("a.csv", "text\none, two", "line 2: 2 fields under a header of 1"),
        ("a.csv", 'text\n"Hi," she said', "line 2"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2: has no text"),
        ("a.jsonl", '{"text": ', "line 1: is not JSON"),
        ("a.xlsx", "", "is not a samples file"),
    ],
)
def test_an_unclear_file_is_refused(name, content, message):
    with pytest.raises(KilnError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_huge_file_is_refused_unread():
    with Path("a.txt").open("wb") as file:
        file.truncate(rows.MAX_BYTES + 1)
    with pytest.raises(KilnError, match="over 50 MB"):
        read_samples(Path("a.txt"))


@given(st.lists(st.text('ab ,;"\t\né\u2028', min_size=1).map(str.strip).filter(bool)), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(texts, separator):
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert [sample.text for sample in read("a.csv", content.getvalue())] == texts


def test_a_sample_in_both_files_is_refused_however_it_is_spaced_or_composed():
    with pytest.raises(KilnError, match=r"e.txt, line 2: is also a calibration sample \(c.txt, line 1\)"):
        check_disjoint(read("e.txt", "other\ncafe\u0301  au lait"), read("c.txt", "café au lait"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"audio": "my clips/a.wav", "text": "one, two"}'),
        ("a.csv", "\ufeffAudio;Reference\r\n\r\nmy clips\\a.wav; one, two\r\n"),
        ("a.tsv", "transcript\taudio\none, two\tmy clips/a.wav"),
    ],
)
def test_a_manifest_as_people_save_it(name, content):
    Path("data").mkdir()
    Path("data", name).write_bytes(content.encode())
    (clip,) = media.read_clips(Path("data", name))
    assert (clip.audio, clip.reference) == (Path("data/my clips/a.wav"), "one, two")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "audio,transcripts\na.wav,one", "Did you mean 'transcript'"),
        ("a.txt", "a.wav", "needs a manifest"),
        ("a.csv", "clip,text\na.wav,one", "one `audio` column"),
        ("a.csv", "audio,text,reference\na.wav,one,two", "line 2: needs an `audio` file, and one text"),
        ("a.jsonl", '{"audio": "a.wav", "text": "one"}\n{"audio": "b.wav"}', "line 2: has no transcript"),
    ],
)
def test_a_bad_manifest_is_refused(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(KilnError, match=message):
        media.read_clips(Path(name))


def test_a_text_encoder_needs_no_audio_that_its_samples_mention(project):
    project.write("data/calibration.jsonl", '{"audio": "absent.wav", "text": "w1 w2"}')
    project.set("models.tiny.calibration", "data/calibration.jsonl")
    assert "results/calibration/tiny.json" in project.build("results/calibration/tiny.json")


def test_a_long_quoted_text_is_read():
    assert len(read("a.csv", f'text,id\n"{"a, " * 60_000}b",1')[0].text) == 180_001


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_an_endless_line_is_refused_with_its_number_and_the_limit(name):
    with pytest.raises(KilnError, match=r"line 3: has a text of 1,200,001 characters, and the limit is 1,000,000"):
        read(name, "text\nshort\n" + "ab " * 400_000 + "c")


def test_an_image_folder_with_metadata_is_read_by_it():
    Path("photos").mkdir()
    Path("photos/one.png").write_bytes(b"")
    Path("photos/metadata.csv").write_text("file_name,label\none.png,owl\n")
    (found,) = media.read_images(Path("photos"))
    assert (found.files, found.reference) == ((Path("photos/one.png"),), "owl")
