"""ONNX Runtime's weights, packed once and mapped. Every session is compared with one that was loaded as usual."""

import fcntl
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from tests.peers.old_onnx import old_onnx_folder
from tests.peers.weighty import write_model
from tests.support.installing import package_folder
from tests.support.running import PATIENCE, UNPRIVILEGED, parse_reports, run

pytestmark = pytest.mark.peers

PROGRAM = sys.executable, Path(__file__).with_name("weighty.py")
LOAD = "load('model.onnx')"


def sharing(cache):
    """Return the options that have workers share weights through this folder."""
    return "--preload", "--env", f"XDG_CACHE_HOME={cache.parent}"


class Site:
    """A folder with a model and a cache."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cpulaunch"
        self.weights = self.cache / "weights"
        self.model = write_model(folder / "model.onnx")
        self.warnings = []

    def run(self, code, *options, **details):
        result = run(*options, "--", *PROGRAM, code, cwd=self.folder, timeout=2 * PATIENCE, **details)
        assert result.returncode == 0, result.stderr
        self.warnings = [line for line in result.stderr.splitlines() if "weights" in line and "warning" in line]
        return result

    def ordinary(self, code=LOAD, **details):
        return shown(parse_reports(self.run(code, **details).stdout))

    def shared(self, code=LOAD, *options, **details):
        return parse_reports(self.run(code, *sharing(self.cache), *options, **details).stdout)

    def entries(self):
        return sorted(path for path in self.weights.glob("*") if path.is_dir())

    def data(self):
        return sorted(str(path) for path in self.weights.glob("*/*.weights"))

    def assert_one_warning(self, fragment):
        (warning,) = self.warnings
        assert fragment in warning
        assert "; " in warning


def shown(reports):
    return [report["shown"] for report in reports]


def mapped(reports):
    return [report["mapped"] for report in reports]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="module")
def first_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("first"))
    site.shared()
    return site


@pytest.fixture(scope="module")
def usual(first_site):
    """What `LOAD` shows without a cache."""
    return first_site.ordinary()


@pytest.fixture
def warm(site, first_site):
    """A site whose cache came with the model's entry in it, as in an image."""
    shutil.copytree(first_site.cache, site.cache)
    return site


def test_racing_workers_map_one_private_entry(site, usual, two_cpus):
    workers = site.shared(LOAD, "-n", 2, umask=0)
    (data,) = site.data()
    assert (shown(workers), mapped(workers), site.warnings) == (usual * 2, [[data]] * 2, [])
    for path in site.cache, *site.cache.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_the_oldest_release_that_packs_gets_aligned_weights_of_its_own(warm):
    """It would crash on the file as it saves it."""
    env = {"PYTHONPATH": package_folder("first-packing-onnx", "onnxruntime==1.21.0")}
    (newer,) = warm.data()
    (report,) = warm.shared(env=env)
    assert [report["shown"]] == warm.ordinary(env=env)
    assert sorted([newer, *report["mapped"]]) == warm.data()


def test_an_older_release_loads_as_usual(site):
    assert mapped(site.shared(f"{LOAD}; {LOAD}", env={"PYTHONPATH": old_onnx_folder()})) == [[], []]
    site.assert_one_warning("1.21 or later")


def test_every_way_to_name_a_model_finds_one_entry(site):
    shutil.copy(site.model, site.folder / "copy.onnx")
    code = """
import pathlib
load('model.onnx', None, ['CPUExecutionProvider'])
load(pathlib.Path('copy.onnx'))
load(path_or_bytes=pathlib.Path('model.onnx').read_bytes(), sess_options=options(intra_op_num_threads=2))"""
    reports = site.shared(code)
    (data,) = site.data()
    assert (shown(reports), mapped(reports)) == (site.ordinary(code), [[data]] * 3)


def test_new_content_under_the_old_name_size_and_time_is_noticed(site):
    write_model(site.folder / "external.onnx", external=True)
    code = f"{LOAD}; load('external.onnx')"
    first = site.shared(code)

    (site.folder / "new").mkdir()
    write_model(site.folder / "new" / "model.onnx", seed=1)
    write_model(site.folder / "new" / "external.onnx", seed=2, external=True)
    for name in "model.onnx", "data":
        before = (site.folder / name).stat()
        shutil.copyfile(site.folder / "new" / name, site.folder / name)
        os.utime(site.folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = site.shared(code)
    assert shown(second) == site.ordinary(code)
    assert len({one["output"] for one in shown(first + second)}) == 3  # The first two hold the same weights.
    assert sorted(data for (data,) in mapped(first + second)) == site.data()


def test_options_that_shape_the_graph_get_entries_of_their_own(site):
    code = """
fixed = options()
fixed.add_free_dimension_override_by_name('batch', 3)
basic = options(graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC)
for chosen in None, fixed, basic, options(('session.disable_prepacking', '1')):
    load('model.onnx', chosen)
load('model.onnx', disabled_optimizers=['MatMulAddFusion'])
load('model.onnx', providers=onnxruntime.get_available_providers())"""
    reports = site.shared(code)
    assert (shown(reports), site.warnings) == (site.ordinary(code), [])
    assert sorted(data for (data,) in mapped(reports)) == site.data()


def test_the_programs_options_stay_as_they_are_and_set_providers_works(site, usual):
    code = """
mine = options()
fields = lambda: [getattr(mine, name) for name, value in vars(type(mine)).items() if isinstance(value, property)]
before = fields()
session = onnxruntime.InferenceSession('model.onnx', mine)
assert fields() == before
report(session)
import shutil; shutil.rmtree('cpulaunch')
session.set_providers(['CPUExecutionProvider'])
report(session)"""
    reports = site.shared(code)
    assert shown(reports) == usual * 2
    assert reports[0]["mapped"]


def test_what_cannot_be_shared_is_loaded_as_usual_with_the_reason(site):
    code = """
added, bias = options(), onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(17, numpy.float32))
added.add_initializer('b3', bias)
load('model.onnx', added)
load('model.onnx', added)
load('model.onnx', options(optimized_model_filepath='saved.ort'))
load('saved.ort')
load('model.onnx', options(('session.disable_cpu_ep_fallback', '0')))
load('model.onnx', providers=['CUDAExecutionProvider', 'CPUExecutionProvider'])
other = onnxruntime.InferenceSession('saved.ort')
load('model.onnx', other.get_session_options())"""
    reports = site.shared(code)
    reasons = "add_initializer", "optimized_model_filepath", "ORT format", "ep_fallback", "CUDA", "unknown origin"
    for reason, warning in zip(reasons, site.warnings, strict=True):
        assert reason in warning
    assert (shown(reports), site.entries()) == (site.ordinary(code), [])


def test_a_small_model_is_left_alone(site):
    write_model(site.model, widths=(1024, 8))
    assert (mapped(site.shared()), site.warnings, site.entries()) == ([[]], [], [])


def test_errors_are_those_of_an_ordinary_load(site):
    write_model(site.folder / "unknown.onnx", operator="Unheard")
    write_model(site.folder / "bereft.onnx", external=True).with_name("data").unlink()
    (site.folder / "cut.onnx").write_bytes(site.model.read_bytes()[:-100_000])
    code = """
for arguments in ['unknown.onnx'], ['bereft.onnx'], ['cut.onnx'], ['absent.onnx'], [7], ['model.onnx', 7]:
    try:
        load(*arguments)
    except Exception as error:
        print(json.dumps([repr(error), repr(error.__context__)]))"""
    usual_errors = site.run(code).stdout
    assert sum(line.startswith("[") for line in usual_errors.splitlines()) == 6
    assert (site.run(code, *sharing(site.cache)).stdout, site.warnings) == (usual_errors, [])


def test_a_read_only_cache_serves_what_it_has(warm, usual):
    (data,) = warm.data()
    for path in warm.cache, *warm.cache.rglob("*"):
        path.chmod(0o500 if path.is_dir() else 0o400)
    write_model(warm.folder / "other.onnx", seed=1)
    reports = warm.shared(f"{LOAD}; load('other.onnx')", "--threads", 3, before=UNPRIVILEGED)
    assert (shown(reports)[:1], mapped(reports)) == (usual, [[data], []])
    warm.assert_one_warning("Permission denied")


def test_a_full_disk_gives_an_ordinary_session_and_leaves_nothing(site, usual):
    """The limits are met early in the library's own save, at its last tensors, and in the aligned copy."""
    code = f"""
import glob, resource
for limit in 1_000_000, 11_800_000, 12_500_000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    {LOAD}
    assert not glob.glob('cache/weights/*/')
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
os.statvfs = lambda path: os.statvfs_result([1] * 10)
{LOAD}"""
    reports = site.shared(code)
    assert (shown(reports), mapped(reports), site.entries()) == (usual * 4, [[]] * 4, [])
    assert all("has room" in warning for warning in site.warnings)
    assert "MiB free" in site.warnings[-1]


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


def test_damaged_entries_are_rebuilt(site, usual):
    damages = [
        ("*.weights", lambda path: os.truncate(path, 1 << 20)),
        ("*.weights", overwrite),
        ("model.onnx", Path.unlink),
        ("manifest.json", lambda path: path.write_text("[]")),
    ]
    code = f"for name in range({len(damages)}): load('model.onnx', disabled_optimizers=[str(name)])"  # an entry each
    site.shared(code)
    before = site.data()
    for entry, (pattern, damage) in zip(site.entries(), damages, strict=True):
        damage(*entry.glob(pattern))
    reports = site.shared(code)
    assert (shown(reports), site.warnings) == (usual * len(damages), [])
    assert sorted(data for (data,) in mapped(reports)) == site.data()
    assert not set(before) & set(site.data())


def test_a_killed_writer_leaves_no_lock_and_its_files_are_cleared(site, usual):
    code = f"os.fsync = lambda descriptor: os.kill(os.getpid(), 9); {LOAD}"
    assert run(*sharing(site.cache), "--", *PROGRAM, code, cwd=site.folder).returncode
    leftover = site.weights / "unfinished-0"  # as after a power cut
    leftover.mkdir()
    reports = site.shared()
    assert (shown(reports), mapped(reports), leftover.exists()) == (usual, [site.data()], False)


def test_a_writer_that_never_finishes_is_not_awaited_for_ever(site, usual):
    site.weights.mkdir(parents=True)
    with (site.weights / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        reports = site.shared(f"import itertools, time; time.monotonic = itertools.count(0, 20).__next__; {LOAD}")
    assert (shown(reports), mapped(reports)) == (usual, [[]])
    site.assert_one_warning("held the lock")


def test_the_entries_used_longest_ago_make_room(warm):
    (used,) = warm.entries()
    os.utime(used, (1, 1))
    for age, name in enumerate(["older", "newer"], 2):
        (warm.weights / name).mkdir()
        with (warm.weights / name / "sparse").open("w") as file:
            file.truncate(4 << 30)
        os.utime(warm.weights / name, (age, age))
    write_model(warm.folder / "other.onnx", seed=1)
    (_, [added]) = mapped(warm.shared(f"{LOAD}; load('other.onnx')"))
    assert set(warm.entries()) == {used, warm.weights / "newer", Path(added).parent}
