"""Whatever happens to a model, and whichever advice is followed, no version of it is lost."""

import contextlib
import hashlib
import re
import shlex
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from faultscope import FaultscopeError, check, repair, seal
from faultscope.integrity.ruling import judge
from tests.support.chat import chat_model
from tests.support.seals import as_version_1, no_loader  # noqa: F401 (a fixture)
from tests.support.versions import (
    overwritten,
    tuned,
    with_harmless_flip,
    with_value,
    with_visible_flip,
    with_weights,
)

pytestmark = pytest.mark.usefixtures("no_loader")

numbers = st.integers(0, 11)


def digest(data):
    return hashlib.sha256(data).hexdigest()


class History(RuleBasedStateMachine):
    """A link to one of two models, and a backup. `intended` is what each file would be without damage."""

    def __init__(self, cli, layout):
        super().__init__()
        self.cli, self.layout, self.home = cli, layout, Path(tempfile.mkdtemp())
        base = layout.read_bytes()
        self.published = {"base": base, "chat": with_weights(base, layout, "blk.0.attn_q.weight", tuned)}
        self.intended = dict(self.published)
        self.vouched = set()
        for name, data in self.published.items():
            (self.home / name).write_bytes(data)
        self.link, self.backup = self.home / "model.gguf", self.home / "backup"
        self.link.symlink_to("base")
        self.backup.write_bytes(base)

    def teardown(self):
        shutil.rmtree(self.home)

    @property
    def name(self):
        return self.link.resolve().name

    @rule(old=st.booleans(), insist=st.sampled_from([False, False, False, True]))
    def seal(self, old, insist):
        path = Path(f"{self.link}.seal")
        before = path.read_bytes() if path.exists() else None
        with contextlib.suppress(FaultscopeError):
            made = seal(self.link, force=True, insist=insist)
            assert before is None or made.old_seal is None or made.old_seal.read_bytes() == before
            self.vouched.add(digest(self.link.read_bytes()))
            if old:
                as_version_1(made.seal)

    @rule(n=numbers)
    def edit(self, n):
        def edited(data):
            return with_value(data, self.layout, "llama.context_length", struct.pack("<I", 1000 + 1000 * n))

        self.link.write_bytes(edited(self.link.read_bytes()))
        self.intended[self.name] = edited(self.intended[self.name])

    @rule(kind=st.sampled_from(["harmless", "visible", "page", "cut"]), n=numbers, in_backup=st.booleans())
    def damage(self, kind, n, in_backup):
        path = self.backup if in_backup else self.link
        data, whole = path.read_bytes(), self.layout.read_bytes()
        full = data + whole[len(data) :]
        damaged = {
            "harmless": lambda: with_harmless_flip(full, self.layout, n),
            "visible": lambda: with_visible_flip(full, self.layout, n),
            "page": lambda: overwritten(full, 8192 + 2048 * n, np.random.default_rng(n).bytes(4096)),
            "cut": lambda: full[: -100 - n],
        }[kind]()
        path.write_bytes(damaged[: len(data)])

    @rule()
    def download_again(self):
        self.link.resolve().unlink()
        (self.home / self.name).write_bytes(self.published[self.name])
        self.intended[self.name] = self.published[self.name]

    @rule()
    def back_up(self):
        shutil.copy(self.link, self.backup)

    @rule()
    def relink(self):
        other = "chat" if self.name == "base" else "base"
        self.link.unlink()
        self.link.symlink_to(other)

    @rule(against=st.booleans())
    def follow_the_advice_of_check(self, against):
        try:
            (model,) = check(self.link, against=self.backup if against else None).models
        except FaultscopeError:
            return
        if model.proofs:
            self.assert_vouched_for()
        for command in re.findall(r"`(faultscope repair [^`]+--replace)`", model.advice or ""):
            assert self.repaired(*shlex.split(command)[1:]).status != 2

    @rule(against=st.booleans())
    def repair_unadvised(self, against):
        words = ["--against", self.backup] if against else []
        self.repaired("repair", self.link, *words, "--replace")

    def repaired(self, *command):
        files = {name: (self.home / name).read_bytes() for name in self.published}
        ran = self.cli(*command)
        before, after = files.pop(self.name), self.link.read_bytes()
        assert all((self.home / name).read_bytes() == data for name, data in files.items())
        if "verified" in ran.out:
            self.assert_vouched_for()
        if after != before:
            self.assert_only_damage_was_taken(before, after)
            repair(self.link, undo=True)
            assert self.link.read_bytes() == before
            self.link.write_bytes(after)
        return ran

    def assert_vouched_for(self):
        data = self.link.read_bytes()
        assert digest(data) in self.vouched or data == self.backup.read_bytes()

    def assert_only_damage_was_taken(self, before, after):
        """Keys and tuned weights stay, and a sound file loses at most what a harmless flip changes."""
        key = slice(0, 4096)
        assert before[key] == after[key]
        differing = np.frombuffer(after, np.uint8) != np.frombuffer(self.intended[self.name], np.uint8)
        if before == self.intended[self.name]:
            assert digest(after) in self.vouched
            assert differing.sum() <= 12


def test_no_history_loses_a_version_or_verifies_what_nobody_vouched_for(cli, tmp_path, monkeypatch):
    # A run can't tell versions of an untrained model apart, and takes seconds.
    monkeypatch.setattr(judge, "contest", lambda *_: None)
    layout = chat_model(tmp_path / "layout.gguf")
    run_state_machine_as_test(
        lambda: History(cli, layout), settings=settings(max_examples=25, stateful_step_count=20)
    )
