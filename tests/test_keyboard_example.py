"""The keyboard example, on a tiny random model and a folder of texts."""

import codecs
import importlib
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import transformers
from support import toy_privacy

import feddl_torch as fdl

EXAMPLE = Path(__file__).parents[1] / "examples" / "keyboard"
LINE = "the café opens when the bell rings\n"


@pytest.fixture
def texts(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("texts")
    del sys.modules["texts"]


@pytest.fixture
def run(texts, monkeypatch, tmp_path, capsys):
    """Run the example on the files in `tmp_path`, and give what it printed."""
    vocabulary = {word: index for index, word in enumerate(["?", *sorted(set(LINE.split()))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    def run(options=""):
        folders = ["--model", str(tmp_path / "model"), "--texts", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", ["train.py", *folders, *options.split()])
        runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@toy_privacy
def test_it_learns_within_the_budget_and_personalises(run, tmp_path, monkeypatch):
    for client in range(41):
        (tmp_path / f"{client}.txt").write_text(LINE * (10 if client else 150), encoding="utf-8")
    (tmp_path / "empty.txt").touch()
    monkeypatch.setattr(fdl, "CentralDP", partial(fdl.CentralDP, seed=0))
    output = run("--rounds 5 --epsilon 20")
    assert "40 clients train, 1 test, and 1 have too little text" in output
    assert "Privacy report: epsilon = 20 " in output
    pretrained, shared, personalised = map(float, re.findall(r"([\d.]+) +[\d.]+% +[\d.]+%", output))
    assert 0.9 * pretrained > shared > personalised


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no .txt files"),
        ({"a.txt": b"", "b.txt": codecs.BOM_UTF8}, "it takes two clients"),
        ({"a.txt": LINE.encode() * 10, "b.txt": LINE.encode() * 10}, "one of them with over 1,024"),
        ({"a.txt": LINE.encode("latin-1")}, "a.txt is not UTF-8"),
        ({"a.txt": "the bell".encode("utf-16-le")}, "a.txt is not UTF-8"),
    ],
)
def test_a_folder_that_cannot_be_used_gets_one_clear_line(files, message, run, tmp_path):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        run()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_byte_order_marks_and_line_ends_change_no_word(encoding, texts, tmp_path):
    (tmp_path / "A.TXT").write_bytes((LINE * 2).replace("\n", "\r\n").encode(encoding))
    assert [text.split() for text in texts.files(tmp_path)] == [LINE.split() * 2]


def test_a_role_says_neither_headings_nor_directions(texts):
    play = "# Title\n\n**Ann**  \n_\\[Aside]_  \nWho knocks? ...\n\n_Enter BEN,\nwet_\n\n## ACT II\n\n"
    play += "**BEN**  \n... I do.\n"
    assert [(role, speech.strip()) for role, speech in texts.spoken(play)] == [("ANN", "Who knocks?"), ("BEN", "I do.")]
