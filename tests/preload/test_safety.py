"""What is imported ahead of the program, and what never is."""

import os
import stat
import sys

import pytest

from tests.support.running import script

pytestmark = pytest.mark.slow

COUNTED = "import os\nopen('runs', 'a').write(f'{__name__} {os.environ.get(\"CPULAUNCH_WORKER_RANK\")}\\n')\n"


def runs(project):
    return sorted((project.folder / "runs").read_text().splitlines())


def test_own_code_runs_once_in_each_worker_and_its_libraries_are_found(project):
    project.program(COUNTED.replace("open(", "_ = open(") + "from package import part")
    project.write("package/__init__.py", "import heavy\n" + COUNTED)
    project.write("package/part.py", "from . import inner\n" + COUNTED)
    project.write("package/inner.py", "import other")
    assert project.preloaded() == ["heavy", "other"]
    assert runs(project) == [f"{name} {rank}" for name in ("__main__", "package", "package.part") for rank in (0, 1)]


@pytest.mark.parametrize("command", [["./serve"], ["python", "-m", "product.cli"]], ids=str)
def test_an_installed_program_is_own_code_too(project, command):
    project.install("product/__init__.py", COUNTED)
    project.install(
        "product/cli.py", "import heavy\nfrom telling import report as main\n__name__ == '__main__' and main()"
    )
    script(
        project.folder / "serve", f"#!{sys.executable}\nimport sys\nfrom product.cli import main\nsys.exit(main())\n"
    )
    assert project.preloaded(command=command) == ["heavy"]
    assert runs(project) == ["product 0", "product 1"]


def test_a_library_that_imports_own_code_is_not_preloaded(project):
    project.install("other.py", "try:\n    import settings\nexcept BaseException:\n    pass")
    project.write("settings.py", COUNTED)
    project.program("import heavy, other")
    assert project.preloaded() == ["heavy"]
    assert runs(project) == ["settings 0", "settings 1"]


PLAIN_SETTINGS = {
    "an assignment": "os.environ['CHOICE'] = 'a'\nimport other",
    "setdefault": "os.environ.setdefault('CHOICE', 'a')\nimport other",
    "update": "os.environ.update({'CHOICE': 'a'}, MORE='b')\nimport other",
    "in another file": "import settings, other",
    "in main": "def main():\n os.environ['CHOICE'] = 'a'\n import other\nif __name__ == '__main__':\n main()",
}


@pytest.mark.parametrize("code", PLAIN_SETTINGS.values(), ids=PLAIN_SETTINGS)
def test_a_variable_in_plain_text_reaches_the_imports_after_it(project, code):
    project.write("settings.py", "from os import environ\nenviron['CHOICE'] = 'a'")
    project.program(f"import os, heavy\nbefore = os.getenv('CHOICE')\n{code}", "before=before")
    for worker in project.workers("--strict"):
        assert (worker["preloaded"], worker["before"]) == (["heavy", "other"], None)
        assert worker["saw"] == {"heavy": None, "other": "a"}


HIDDEN_SETTINGS = {
    "computed": "os.environ['CHOICE'] = 'A'.lower()",
    "conditional": "if os.sep:\n os.environ['CHOICE'] = 'a'",
    "in a loop": "for name in ['CHOICE']:\n os.environ[name] = 'a'",
    "through an alias": "variables = os.environ\nvariables['CHOICE'] = 'a'",
    "renamed": "from os import environ as e\ne['CHOICE'] = 'a'",
    "by a function": "from settings import outer as go\ndone = go()",
    "by a class": "import settings\ndone = settings.Settings()",
    "by a conditional import": "if os.sep:\n import eager",
    "by a library": "heavy.configure()",
    "by a library, conditionally": "if os.sep:\n heavy.configure()",
    "by a library, in another file": "import calling",
    "in a module of a computed name": "import importlib\ndone = importlib.import_module('EAGER'.lower())",
    "in a try": "try:\n os.environ['CHOICE'] = 'a'\nfinally:\n pass",
    "by dotenv": "done = heavy.load_dotenv()",
    "before a return": "def go():\n if not os.sep: return\n os.environ['CHOICE'] = 'a'\ndone = go()",
}
SETTINGS = """
import os
def outer():
    inner()
def inner():
    os.environ["CHOICE"] = "a"
class Settings:
    def __init__(self):
        inner()
"""


@pytest.mark.parametrize("code", HIDDEN_SETTINGS.values(), ids=HIDDEN_SETTINGS)
def test_any_other_variable_ends_the_preloading_and_takes_effect(project, code):
    project.install("heavy.py", "configure = load_dotenv = lambda: os.environ.update(CHOICE='a')")
    project.write("settings.py", SETTINGS)
    project.write("calling.py", "from heavy import configure\nconfigure()")
    project.write("eager.py", "import os\nos.environ['CHOICE'] = 'a'")
    project.program(f"import os, heavy\n{code}\nimport other")
    for worker in project.workers():
        assert (worker["preloaded"], worker["saw"]["other"]) == (["heavy"], "a")
    assert project.said.count("leaves other to each worker, since ") == 1


def test_a_variable_behind_a_missing_module_is_not_set(project):
    project.write("gpu.py", "import os\nos.environ['CHOICE'] = 'gpu'")
    project.program("try:\n import missing\n import gpu\nexcept ImportError:\n pass\nimport heavy")
    assert [worker["saw"] for worker in project.workers()] == [{"heavy": None}] * 2


@pytest.mark.parametrize(("keeps", "preloaded"), [(True, ["heavy", "other"]), (False, ["heavy"])])
def test_a_logging_set_up_silences_no_later_library(project, keeps, preloaded):
    project.install("other.py", "import logging\nlog = logging.getLogger('other')")
    settings = {"version": 1, **({"disable_existing_loggers": False} if keeps else {})}
    code = f"import heavy, logging.config\nlogging.getLogger('a').setLevel(9)\nlogging.config.dictConfig({settings})"
    project.program(f"{code}\nimport other", "silenced=other.log.disabled")
    assert [(worker["preloaded"], worker["silenced"]) for worker in project.workers()] == [(preloaded, False)] * 2


def test_an_import_after_a_librarys_call_in_a_method_is_never_learned(project):
    project.install("heavy.py", "def use(): pass")
    project.program("import heavy\nclass Plot:\n def draw(self):\n  heavy.use()\n  import other\nPlot().draw()")
    assert [project.preloaded(), project.preloaded()] == [["heavy"], ["heavy"]]


def test_a_librarys_temporary_folder_outlasts_the_first_worker(project):
    project.install("heavy.py", "import tempfile\nFOLDER = tempfile.TemporaryDirectory(dir='.')")
    project.program("import heavy", "folder=heavy.FOLDER.name")
    assert (project.folder / project.workers()[0]["folder"]).is_dir()


def test_a_changed_search_path_finds_the_programs_copy(project):
    project.write("vendor/other.py", "import os\nPID, SAW = os.getpid(), 'vendored'")
    project.program("import sys, heavy\nsys.path[:0] = ['vendor']\nimport other")
    assert [worker["saw"]["other"] for worker in project.workers()] == ["vendored"] * 2


def test_a_file_named_like_a_standard_module_still_wins(project):
    project.write("hashlib.py", "OURS = True")
    project.program("import heavy, hashlib", "ours=hashlib.OURS")
    assert project.preloaded() == []
    assert "hashlib.py has the name" in project.said


def test_the_users_sitecustomize_runs_in_each_worker_and_its_variables_count(project):
    (project.installed / "sitecustomize.py").write_text(COUNTED + "os.environ['CHOICE'] = 'a'")
    project.program("import heavy")
    assert [(worker["preloaded"], worker["saw"]) for worker in project.workers()] == [(["heavy"], {"heavy": "a"})] * 2
    assert [line for line in runs(project) if "None" not in line] == ["sitecustomize 0", "sitecustomize 1"]


UNFIT_LIBRARIES = {
    "starts threads": "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    "starts a process": "os.posix_spawnp('true', ['true'], {})",
    "keeps": "log = open('log', 'a')",
    "reads CPULAUNCH_WORKER_RANK": "RANK = os.getenv('CPULAUNCH_WORKER_RANK')",
    "configures logging": "import logging\nlogging.basicConfig()",
    "sets OMP_PLACES": "os.environ['OMP_PLACES'] = 'cores'",
}


@pytest.mark.parametrize("effect", UNFIT_LIBRARIES)
def test_an_import_that_a_fork_would_break_is_left_to_the_workers(project, effect):
    project.install("unfit.py", UNFIT_LIBRARIES[effect])
    project.program("import heavy, unfit, other")
    assert project.preloaded() == ["heavy"]
    assert f"leaves unfit, other to each worker, since importing unfit {effect}" in project.said


def test_strict_refuses_before_any_worker_whatever_the_restart_policy(project):
    project.install("unfit.py", UNFIT_LIBRARIES["starts threads"])
    project.program("import heavy, unfit")
    result = project.run("--strict", "--restart", "always", "-q")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "importing unfit starts threads" in result.stderr


def test_optional_and_unreached_imports_cost_nothing(project):
    project.program("""
        import sys, typing
        try:
            import missing
        except ImportError:
            pass
        try:
            from email.nothing import such
        except ImportError:
            pass
        if typing.TYPE_CHECKING or "--other" in sys.argv:
            import other
        def unused():
            import other
        import heavy
    """)
    assert project.preloaded("--strict") == ["heavy"]


@pytest.mark.parametrize("fault", ["raise OSError('no model')", "os.abort()"])
def test_a_library_that_fails_does_so_in_the_worker_too(project, fault):
    project.install("heavy.py", f"import resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{fault}")
    project.program("import heavy")
    assert project.run().returncode == (1 if "raise" in fault else 134)


def test_a_script_as_an_editor_saves_it(project):
    code = "import os\r\nos.environ['CHOICE'] = 'é'\r\nimport heavy, telling\r\ntelling.report()"
    (project.folder / "main.py").write_bytes(code.encode("utf-8-sig"))
    assert [(worker["preloaded"], worker["saw"]) for worker in project.workers()] == [(["heavy"], {"heavy": "é"})] * 2


LAZY = "import heavy\nheavy.load()"


def test_lazy_imports_are_learned_for_the_next_launch_and_forgotten_after_an_edit(project):
    project.install("heavy.py", "def load():\n import other\nimport importlib.util\nimportlib.util.find_spec('unused')")
    project.install("unused.py")
    project.program(LAZY)
    assert [project.preloaded(), project.preloaded()] == [["heavy"], ["heavy", "other"]]
    assert stat.S_IMODE(os.stat(project.cache / "cpulaunch").st_mode) == 0o700
    project.program("import heavy")
    assert project.preloaded() == ["heavy"]


def test_a_lazy_import_under_other_variables_is_not_learned(project):
    project.install("heavy.py", "def load():\n os.environ['CHOICE'] = 'a'\n import other")
    project.program(LAZY)
    project.workers()
    assert [worker["saw"]["other"] for worker in project.workers()] == ["a", "a"]


def test_an_unfit_lazy_import_is_tried_once(project):
    project.install("heavy.py", "def load():\n import unfit, other")
    project.install("unfit.py", UNFIT_LIBRARIES["starts threads"])
    project.program(LAZY)
    project.workers()
    for is_news in True, False:
        assert project.preloaded("--strict") == ["heavy", "other"]
        assert ("leaves unfit" in project.said) == is_news


def test_a_cache_that_cannot_be_written_or_read_costs_only_the_lazy_imports(project):
    project.install("heavy.py", "def load():\n import other")
    project.program(LAZY)
    project.cache.mkdir(0o500)
    assert project.preloaded("--strict") == ["heavy"]
    assert "XDG_CACHE_HOME" in project.said
    project.cache.chmod(0o700)
    project.workers()
    (record,) = (project.cache / "cpulaunch" / "imports").iterdir()
    record.write_bytes(b"\xff\0\n..\nmain\nother\nhalf_writ")
    assert project.preloaded("--strict") == ["heavy", "other"]
