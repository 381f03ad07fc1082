from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from codemods.findings import Confidence, Finding
from codemods.patches import Candidate, Edit, KernelId, Patch
from patcher.forge import branches, groups, markers
from patcher.forge.markers import Marker, Subject
from patcher.forge.remotes import Remote
from patcher.outcomes import Outcome
from patcher.report import pull_request
from patcher.verify.verdicts import Evidence, Verdict

quick = settings(derandomize=True, deadline=None, max_examples=150)
PIECES = ["`", "``", "@name", "|", "[a](b)", "\x1b[2J", "\n", " ", "#12", "<b>", "-->", "*", "_", "\\", "é", "www.a.b"]
awkward = st.lists(st.sampled_from([*PIECES, "word", "/close", "&amp;", "$", ":tada:", "."]), min_size=1).map("".join)


def outcome(path, kernel="k", rule="int64-offsets", evidence=None, message="a * b wraps once x holds more than 2^31"):
    file = Path("/r", path)
    finding = Finding(rule, file, 3, 1, kernel, Confidence.LIKELY, message)
    patch = Patch(rule, (finding,), (KernelId(file, kernel),), ())
    return Outcome(patch, Candidate("1 cast", (Edit(file, 0, 0, ""),)), evidence or Evidence(Verdict.UNCHECKED))


@quick
@given(awkward)
def test_repository_text_stays_text(text):
    evidence = Evidence(Verdict.PROVED, text, 1.0, witness=text, device=text, notes=(text,))
    shown = outcome(f"a{text}.py", text, evidence=evidence, message=f"{text} wraps once {text} holds more than {text}")
    held = Outcome(shown.patch, shown.candidate, evidence, text)
    facts = pull_request.Facts([shown], [held], outcome("b.py", message=text).patch.findings, Path("/r"), "0" * 40)
    facts = replace(facts, callers={shown.patch.kernels[0]: [text]}, faulty_elsewhere=frozenset(shown.patch.kernels))
    marker = Marker({Subject("rule", text, text): ""}, "", "")
    body = markers.written("", pull_request.body(facts, 10**6), marker)
    assert markers.read(body) == marker
    tokens = MarkdownIt("commonmark").enable("table").parse(body)
    assert [token.content.count("-->") for token in tokens if token.type == "html_block"] == [1, 1]
    cells = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "td_open"]
    assert cells[1:] == ["1 cast", "proved", "×1.000"]
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "code_inline", "strong_open", "strong_close", "softbreak"}
    outside = "".join(child.content for child in inline if child.type == "text") + pull_request.title(facts)
    assert not any(piece in outside for piece in ("@", "#", "`", "|", "[", "\x1b", "<", "$", ":tada:"))
    assert "\x1b" not in body and not any(line.startswith("/") for line in body.splitlines())


def test_the_body_gives_the_evidence_and_what_was_held_back():
    evidence = Evidence(Verdict.PROVED, None, 1.0042, 1.19, witness="the original faults", device="NVIDIA H200")
    slow = outcome("a.py", "slow")
    held = Outcome(slow.patch, slow.candidate, Evidence(Verdict.REJECTED), "9.0% slower")
    body = pull_request.body(
        pull_request.Facts([outcome("a.py", evidence=evidence)], [held], [], Path("/r"), "f"), 9999
    )
    assert "| `k` | 1 cast | proved | ×1.004 (large inputs ×1.190) |" in body
    for part in ("GPU: NVIDIA H200", "Witness: the original faults", "`slow`, int64-offsets: 9.0% slower"):
        assert part in body


def test_a_witness_sets_its_arguments_as_code_whole():
    witness = "on the same data with stride = 27,264,000, n = 3 the original is wrong in a and the patch is right"
    shown = outcome("a.py", evidence=Evidence(Verdict.PROVED, witness=witness))
    body = pull_request.body(pull_request.Facts([shown], [], [], Path("/r"), "f"), 9999)
    assert "with `stride = 27,264,000, n = 3`, the original is wrong in `a` and the patch is right." in body


def test_a_marker_and_a_seal_of_version_1_are_read():
    stored = '{"subjects":{"grid-stride":{"a\\u0020b.cu":{"k":"0a"}}},"title":"t","content":"c","possible":false,'
    body = f'text\r\n<!-- kpatch:1 {stored}"withdrawn":true}} -->\r\n'
    assert markers.read(body) == Marker({Subject("grid-stride", "a b.cu", "k"): None}, "t", "c", False, True)
    assert markers.read(body.replace('"title"', "")) is None
    assert branches._Commit("t", ["p"], "Title\n\nKpatch-Seal: 1-c4ba3bdd19ff\nSigned-off-by: A <a>\n").is_sealed
    assert branches.branch_for("main", markers.read(body).subjects) == "kpatch/grid-stride-a-b-665cd03a"


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9), st.sampled_from(["x", "y"])), max_size=40))
def test_groups_hold_each_patch_once_and_never_share_a_file(patches):
    outcomes = [outcome(f"{folder}/{file}.py", f"k{n}", rule) for n, (folder, file, rule) in enumerate(patches)]
    bundles = groups.bundled(groups.inseparable(outcomes))
    assert sorted(id(item) for bundle in bundles for item in bundle) == sorted(map(id, outcomes))
    files = [{item.candidate.paths for item in bundle} for bundle in bundles]
    assert sum(map(len, files)) == len(set().union(*files))
    assert all(len(bundle) <= groups.MAX_PATCHES or len(own) == 1 for bundle, own in zip(bundles, files, strict=True))


@pytest.mark.parametrize(
    ("url", "api", "path"),
    [
        ("git@github.com:o/r.git", "https://api.github.com", "o/r"),
        ("https://x:secret@github.com/o/r/", "https://api.github.com", "o/r"),
        ("ssh://git@github.example.org:2222/o/r.git", "https://github.example.org/api/v3", "o/r"),
        ("https://example.ghe.com/o/r", "https://api.example.ghe.com", "o/r"),
        ("https://gitlab.com/group/sub/r.git", "https://gitlab.com/api/v4", "group/sub/r"),
        ("http://gitea.example.org:3000/git/o/r", "http://gitea.example.org:3000/git/api/v1", "git/o/r"),
    ],
)
def test_addresses(url, api, path):
    remote = Remote.parse(url)
    assert (remote.api_url(remote.kind), remote.path) == (api, path)
    assert "secret" not in repr(remote)


@pytest.mark.parametrize(
    ("url", "api", "project"),
    [
        ("https://a.example/git/group/sub/r.git", "https://a.example/git/api/v4/", "group/sub/r"),
        ("https://a.example/git/group/r.git", "https://a.example/api/v4", "git/group/r"),
        ("https://a.example/gitters/r.git", "https://proxy.example/git/api/v4", "gitters/r"),
        ("https://a.example/gitters/r.git", "https://proxy.example/git", "gitters/r"),
        ("https://a.example/git/r.git", "https://proxy.example/git/api/v4", "git/r"),
        ("git@a.example:git/group/r.git", "https://a.example/git/api/v4", "git/group/r"),
    ],
)
def test_a_sub_path_is_no_part_of_a_gitlab_project(url, api, project):
    assert Remote.parse(url).gitlab_project(api) == project
