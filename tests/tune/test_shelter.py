"""What a sheltered program sees, and that the user's files stay as they were."""

import functools
import os
import py_compile
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.tune.sheltering import WAYS, choosing, output_of, sheltered, state, write
from truestep.errors import InputError
from truestep.tune.shelter import Shelter, ways
from truestep.tune.shelter.inside.plan import LANDLOCK, OVERLAY, REDIRECT, USER_OVERLAY

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

FILES = {"old.txt": "old\n", "out/a.txt": "a\n", "out/deep/b.txt": "b\n", "data/c.txt": "c\n"}


@pytest.fixture(scope="module", params=WAYS)
def shelter(request):
    with sheltered(request.param) as shelter:
        yield shelter


def lay_out(root):
    for name in ("project", "elsewhere", "else, where:"):
        write(root / name, FILES)
    for folder in (root / "project", root / "elsewhere"):
        (folder / "near").symlink_to("data")
        (folder / "far").symlink_to(root / "else, where:" / "data")
    return root / "project"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path / "real"))
    return Path.cwd()


# Each runs in the folder `at`, which is named in full or is ".".
WRITERS = {
    "open": """
        open(p("new.txt"), "w").write("new"); open(p("old.txt"), "a").write("more")
        with open(p("out/a.txt"), "r+b") as file: file.write(b"A"); assert file.name == p("out/a.txt")
        open(os.fsencode(p("data/c.txt")), "w").write("bytes")
        fails(FileExistsError, open, p("out/deep/b.txt"), "x"); fails(FileNotFoundError, open, p("no/x"), "w")
        with open(p("new.txt"), "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped: mapped[:1] = b"N"
        """,
    "pathlib": """
        (at / "x/y").mkdir(parents=True); (at / "x/y/z").write_text("z"); (at / "old.txt").touch()
        (at / "out/a.txt").replace(at / "x/a"); (at / "data/c.txt").unlink(); (at / "data").rmdir()
        print(sorted(str(each.relative_to(at)) for each in at.rglob("*.txt")), (at / "out").is_symlink())
        assert (at / "out/deep/../deep/b.txt").resolve() == at.resolve() / "out/deep/b.txt"
        """,
    "os": """
        os.truncate(p("old.txt"), 2); os.chmod(p("old.txt"), 0o600); os.utime(p("out/a.txt"), (5, 5))
        print(oct(os.stat(p("old.txt")).st_mode), os.path.getmtime(p("out/a.txt")))
        fails(OSError, os.rmdir, p("data")); fails(FileExistsError, os.mkdir, p("data"))
        fails(OSError, os.remove, p("data")); fails(OSError, os.replace, p("out"), p("data"))
        os.chdir(p("out")); open("here", "w").close(); print(sorted(os.listdir()), os.getcwd()[-4:])
        pickle.loads(pickle.dumps(os.remove))("../old.txt"); print(os.path.exists("../old.txt"))
        """,
    "links": """
        os.link(p("old.txt"), p("hard")); open(p("hard"), "a").write("through")
        os.symlink(os.path.abspath(p("out")), p("soft")); open(p("soft/a.txt"), "w").write("through")
        open(p("near/c.txt"), "a").write("near"); open(p("far/c.txt"), "a").write("far")
        print(os.readlink(p("near")), os.readlink(p("soft")) == os.path.abspath(p("out")))
        print(open(os.path.realpath(p("far/c.txt"))).read()); os.unlink(p("near"))
        """,
    "shutil": """
        shutil.copytree(p("out"), p("copy")); shutil.copy2(p("old.txt"), p("data"))
        os.rename(p("out"), p("moved")); print(open(p("moved/deep/b.txt")).read()); shutil.rmtree(p("moved"))
        os.makedirs(p("out")); shutil.move(p("data"), p("out"))
        with tempfile.NamedTemporaryFile("w", delete=False) as file: file.write("whole")
        os.replace(file.name, p("old.txt"))
        """,
    "sqlite": """
        for _ in range(2):
            with sqlite3.connect(at / "out/runs.db") as db:
                db.execute("create table if not exists t (x)"); db.execute("insert into t values (1)")
        db = sqlite3.connect(f"file:{at}/out/runs.db?mode=ro", uri=True)
        print(db.execute("select * from t").fetchall())
        os.remove(p("out/runs.db"))
        """,
    "programs": """
        assert not os.system(f'echo "new" > {at}/new.txt; echo "more" >> {at}/old.txt; rm -r {at}/out/deep')
        subprocess.run(["cp", at / "old.txt", at / "data/c.txt"], check=True)
        subprocess.run(f"mkdir -p '{at}/a b/c' && cat old.txt > out/a.txt", shell=True, check=True, cwd=at)
        subprocess.run([sys.executable, "-c", f"open({p('out/child')!r}, 'w').write('child')"], check=True)
        print(subprocess.check_output(["cat", p("out/child")]))
        print(subprocess.check_output("find data -type f; cat $(pwd)/old.txt", shell=True, cwd=at))
        print(subprocess.check_output(["find", "out", "-type", "f", "-name", "a*"], cwd=at))
        subprocess.run('mkdir -p "$PWD"/tmp/made', shell=True, check=True, cwd=at)
        """,
}
AROUND = """\
import mmap, os, pickle, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
at, whole = Path(sys.argv[1]), os.path.abspath(sys.argv[1])
def p(name): return os.path.join(at, name)
def fails(kind, function, *args):
    try: function(*args)
    except kind: return
    raise AssertionError(args)
{}
for folder, folders, files in sorted(os.walk(whole)):
    print(folder[len(whole):], sorted(folders), [(name, Path(folder, name).read_text())
        for name in sorted(files) if os.path.exists(os.path.join(folder, name))])
"""


@functools.cache
def unsheltered(program, at):
    with tempfile.TemporaryDirectory() as folder:
        twin = lay_out(Path(folder))
        command = [sys.executable, "-S", "-c", program, at if at == "." else twin.parent / at]
        return subprocess.check_output(command, cwd=twin, text=True)


@pytest.mark.parametrize("at", [".", "elsewhere"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_program_sees_its_own_writes_and_nobody_else_does(shelter, project, writer, at):
    program = AROUND.format(textwrap.dedent(WRITERS[writer]))
    before = state(project.parent)
    said = output_of(shelter, program, at if at == "." else project.parent / at)
    assert state(project.parent) == before
    assert said == unsheltered(program, at)


def test_native_code_changes_nothing(shelter, project):
    before = state(project.parent)
    program = """
        import ctypes, os, sys
        c, folder = ctypes.CDLL(None), os.fsencode(sys.argv[1])
        file = folder + b"/old.txt"
        c.fchmod(c.open(file, os.O_RDONLY), 0o600); c.futimens(c.open(file, os.O_RDONLY), None)
        c.chmod(file, 0o600); c.utime(file, None); c.chown(file, os.getuid(), -1)
        c.setxattr(file, b"user.mark", b"1", 1, 0); c.truncate(file, 1); c.open(file, os.O_TRUNC)
        c.write(c.open(file, os.O_WRONLY), b"x", 1)
        c.link(file, b"hard"); c.write(c.open(b"hard", 1), b"x", 1)
        c.write(c.open(b"data/c.txt", os.O_WRONLY), b"x", 1); c.chmod(b"out", 0o700)
        c.mkdir(folder + b"/new", 0o777); c.rename(file, folder + b"/moved"); c.unlink(folder + b"/out/a.txt")
        """
    output_of(shelter, program, project)
    assert state(project.parent) == before


def test_a_link_out_of_scratch_is_no_way_out(shelter, project):
    before, link = state(project), shelter.scratch / "link"
    link.symlink_to(project / "old.txt")
    program = "import os, sys; os.chmod(sys.argv[1], 0o600); open(sys.argv[1], 'w').write('new')"
    assert output_of(shelter, f"{program}; print(open('old.txt').read())", link) == "new\n"
    assert state(project) == before


def test_only_scratch_lasts(shelter, project):
    program = """
        import os, sys, tempfile
        places = [f"{each}/truestep-test-left" for each in (".", tempfile.gettempdir(), "/dev/shm")]
        places += sys.argv[1:]
        print([os.path.exists(each) for each in places])
        for each in places: open(each, "w").close()
        """
    assert output_of(shelter, program, shelter.scratch / "left") == "[False, False, False, False]\n"
    assert output_of(shelter, program, shelter.scratch / "left") == "[False, False, False, True]\n"
    assert [each for each in shelter.scratch.parent.iterdir() if each.name.isdigit()] == []


def test_a_tokenizer_is_saved_and_loaded(shelter, project):
    pytest.importorskip("tokenizers")
    program = """
        import sys, tokenizers
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 7})).save(sys.argv[1])
        print(tokenizers.Tokenizer.from_file(sys.argv[1]).get_vocab())
        """
    assert output_of(shelter, program, project / "old.txt") == "{'a': 7}\n"
    assert (project / "old.txt").read_text() == "old\n"


SHOWING = """
    import inspect, io, linecache, multiprocessing, os
    import helper
    def show(): print("old", helper.word(), flush=True)
    if __name__ == "__main__":
        show()
        worker = multiprocessing.get_context("spawn").Process(target=show); worker.start(); worker.join()
        file = helper.__file__
        texts = [inspect.getsource(helper), "".join(linecache.getlines(file)), open(file).read()]
        print({*texts, io.open_code(file).read().decode()}, os.path.getsize(file))
    """


@pytest.mark.parametrize("stale", ["TIMESTAMP", "UNCHECKED_HASH"])
def test_sources_are_what_every_reader_and_worker_sees(shelter, project, stale):
    old, new = "def word(): return 'old'\n", "def word(): return 'new'\n"
    write(project, {"train.py": SHOWING, "lib/helper.py": old})
    (linked := project.parent / "elsewhere" / "lib").symlink_to(project / "lib")
    py_compile.compile("lib/helper.py", invalidation_mode=py_compile.PycInvalidationMode[stale])
    before, main = state(project.parent), textwrap.dedent(SHOWING).replace('"old"', '"new"')
    sources = {project / "train.py": main.encode(), Path("lib/helper.py"): new.encode()}
    said = output_of(shelter, [sys.executable, project / "train.py"], sources=sources, PYTHONPATH=str(linked))
    assert said == f"new new\nnew new\n{ {new} } {len(new)}\n"
    assert state(project.parent) == before


def test_paths_are_spelled_as_the_user_knows_them(shelter, project):
    write(project, {"lib/helper.py": "", "lib/sitecustomize.py": "print('mine')"})
    program = """
        import helper, os, sitecustomize, sys
        print(helper.__file__, sitecustomize.__file__, os.getcwd(), os.path.realpath("near"))
        print([name for name in ("truestep", "torch") if name in sys.modules])
        """
    said = output_of(shelter, program, sources={project / "lib/helper.py": b"x = 1"}, PYTHONPATH="lib")
    paths = f"{project}/lib/helper.py {project}/lib/sitecustomize.py {project} {project}/data"
    assert said == f"mine\n{paths}\n[]\n"


def test_functions_that_were_bound_before_ours_are_redirected_too(shelter, project):
    early = (
        "import glob, pathlib, shutil, sys, tokenize; sys.path.insert(0, sys.argv[1]); import sitecustomize"
    )
    startup = Path(ways.__file__).parent / "inside" / "startup"
    program = f"""if 1:
        try: {early}
        except ImportError: pass
        pathlib.Path(sys.argv[2], "new.py").write_text("new"); shutil.rmtree(sys.argv[2] + "/out")
        print(tokenize.open(sys.argv[2] + "/new.py").read(), glob.glob(sys.argv[2] + "/ou*"))
        """
    assert output_of(shelter, [sys.executable, "-S", "-c", program], startup, project) == "new []\n"


def test_streams_status_and_environment(shelter, project):
    output = project.parent / "output.txt"
    line = "cat; echo $WANDB_MODE $MPLBACKEND $GIVEN; echo error >> /dev/stderr; echo > /dev/null; exit 3"
    assert shelter.run(["sh", "-c", line], {}, output, 60, {"GIVEN": "given"}) == 3
    assert output.read_text() == "disabled Agg given\nerror\n"
    assert shelter.run(["sh", "-c", "kill -SEGV $$"], {}, output, 60) == -11
    assert shelter.run(["no-such-program"], {}, output, 60) == 127
    cache = Path(output_of(shelter, ["printenv", "TORCHINDUCTOR_CACHE_DIR"]).strip())
    assert cache.parent == shelter.scratch and cache.name.startswith("torchinductor_")


def test_a_refusal_that_may_be_ours_is_explained(project):
    with sheltered(LANDLOCK) as shelter:
        output = shelter.scratch / "output"
        assert shelter.run([sys.executable, "-S", "-c", "open('old.txt', 'w')"], {}, output, 60) == 1
        assert output.read_text().splitlines()[-1].startswith('"Permission denied" may come from how')


def test_a_daemons_socket_answers(shelter, project):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/socket")
        server.listen()
        program = "import socket, sys; print(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]))"
        assert output_of(shelter, program, f"{folder}/socket") == "0\n"


@pytest.mark.parametrize("way", [OVERLAY, USER_OVERLAY])
def test_a_project_in_shared_memory(way, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.chdir(lay_out(Path(folder)))
        before = state(Path(folder))
        with sheltered(way) as shelter:
            assert output_of(shelter, ["sh", "-c", "echo new >> old.txt; cat old.txt"]) == "old\nnew\n"
        assert state(Path(folder)) == before


def test_landlock_does_not_promise_for_a_project_in_shared_memory(monkeypatch):
    with sheltered(LANDLOCK):
        monkeypatch.setattr(ways, "in_order", lambda: [LANDLOCK])
    monkeypatch.chdir("/dev/shm")
    with pytest.raises(InputError, match="/dev/shm"), Shelter():
        pass
    with Shelter(unprotected=True) as shelter:
        assert not shelter.protects


@pytest.mark.parametrize("way", WAYS)
def test_mounts_in_the_project(way, project):
    """`data` is another file system, and `out`, which holds a source, is read-only."""
    mounts = "mount -t tmpfs none data && echo c > data/c.txt && mount --bind -o ro out out"
    unshare = ["unshare", "-m" if way == OVERLAY else "-Urm", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*unshare, mounts], capture_output=True).returncode:
        pytest.skip("cannot mount")
    with sheltered(way):
        before = state(project)
    line = "echo new >> old.txt; echo new >> data/c.txt; cat old.txt data/c.txt out/a.txt; rm -r out 2>&-"
    program = f"""{choosing(way)}from pathlib import Path; from truestep.tune.shelter import Shelter
with Shelter() as shelter:
    shelter.run(["sh", "-c", {line!r}], {{Path("out/a.txt"): b"edited "}}, shelter.scratch / "out", 60)
    print(*(shelter.scratch / "out").read_text().split(), "/", *Path("data/c.txt").read_text().split())"""
    said = subprocess.check_output(
        [*unshare, f'{mounts} && "$0" -c "$1"', sys.executable, program], text=True
    )
    assert said == "old new c new edited / c\n"
    assert state(project) == before


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can give folders away")
def test_folders_of_other_owners_and_groups(project, monkeypatch):
    other = project.parent / "elsewhere"
    for folder in (project.parent, other):
        os.chown(folder, 4242, 4242)
    with sheltered(USER_OVERLAY) as shelter:
        line = 'echo new >> old.txt; echo new > "$0"; cat old.txt "$0"'
        assert output_of(shelter, ["sh", "-c", line], other / "new.txt") == "old\nnew\nnew\n"
    os.chown(project / "out", 0, 4343)
    monkeypatch.setattr(os, "getgroups", lambda: [4343])
    assert list(ways.in_order()) == [OVERLAY, LANDLOCK, USER_OVERLAY]


def test_a_way_that_does_not_protect_is_found_out(monkeypatch, project):
    monkeypatch.setattr(ways, "in_order", lambda: [REDIRECT])
    shelter = Shelter()
    with pytest.raises(InputError, match=r"a write got through.*--unprotected"), shelter:
        pass
    assert not shelter.scratch.parent.exists()


def test_unprotected_uses_the_best_way_that_there_is(shelter, project):
    with Shelter(unprotected=True) as other:
        assert other.protects


def test_with_no_way_sources_are_still_served(project):
    write(project, {"helper.py": "print('old')"})
    before = state(project)
    with sheltered(None) as shelter:
        program = "import helper; open('old.txt', 'w').close()"
        assert output_of(shelter, program, sources={project / "helper.py": b"print('new')"}) == "new\n"
        assert not shelter.protects
    assert state(project) == before
