"""`pr --call`, against the mock of GitHub."""

from functools import partial
from textwrap import indent

from tests.patcher.calls.conftest import LIBRARY, TRAIN
from tests.patcher.forge.servers import GitHub


def test_one_pull_request_carries_the_call(tmp_path, clones, pr, request):
    mock = GitHub(tmp_path / "forge")
    request.addfinalizer(mock.server_close)
    request.addfinalizer(mock.shutdown)
    files = {name: (LIBRARY / name).read_text() for name in ("layer.py", "gradient.py")}
    _, checkout = clones(mock.folder / "owner/kernels.git", f"{mock.url}/owner/kernels.git", files)
    (checkout.folder / "train.py").write_text(TRAIN)
    run = partial(pr, "--forge", mock.kind, "--require", "none", KPATCH_TOKEN=mock.token)

    said = run("--call", "train.py", "--dry-run")
    assert "Would open 1 pull request." in said and "+    row = tl.program_id(0).to(tl.int64)" in said
    assert not mock.items

    run("--call", "train.py")
    [opened] = map(mock.view, mock.items)
    assert opened["title"].endswith("in double")
    assert "`rows = 3,000,000`" in opened["body"] and indent(TRAIN, " ", bool) in opened["body"]
    assert "With this change the call is right" in opened["body"]
    assert checkout.git("status", "--porcelain", "--untracked-files=no") == ""

    assert "Left alone" in run()
    assert mock.view(mock.items[0]) == opened
