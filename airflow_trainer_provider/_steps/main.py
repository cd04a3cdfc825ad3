"""`python steps.zip STEP`: runs one step and reports how it ended."""

import json
import os
import signal
import sys
import traceback

from . import launcher
from .account import settle_in
from .catalog import find_step, load_step
from .credentials import redact, site_credentials
from .errors import BadInput, NotMadeYet, StepError, Terminated
from .faults import RESTART_CODE
from .fit import check_fit
from .own_code.requirements import use_packages
from .process import ProgramFailed, failing_on_sigterm
from .reporting import report_error, report_outputs, say
from .room import explaining_no_room
from .step import SETTINGS_VARIABLE, Outputs
from .workspace import HOME, Workspace


def main() -> int:
    if launcher.is_wanted():
        return launcher.launch([sys.executable, *sys.orig_argv[1:]], redact)
    try:
        settle_in()
        with failing_on_sigterm(), site_credentials():
            outputs = _run("".join(sys.argv[1:2]))
        report_outputs(outputs)
    except Terminated as stop:
        if cause := stop.__cause__:
            print(redact("".join(traceback.format_exception(cause))), file=sys.stderr)
            _fail(
                "The step was stopped by SIGTERM and failed as it wound down, so what it was saving is lost. "
                f"It will carry on from its last whole checkpoint. {type(cause).__name__}: {cause}"
            )
        else:
            _fail("The step was stopped by SIGTERM before it finished. Run it again to carry on.")
        return 128 + signal.SIGTERM
    except StepError as error:
        _fail(str(error), bad_input=isinstance(error, BadInput))
        return RESTART_CODE if isinstance(error, ProgramFailed) and error.code == RESTART_CODE else 1
    except (Exception, SystemExit) as error:  # A framework's sys.exit(0) skips the step's checks.
        print(redact(traceback.format_exc()), file=sys.stderr)
        _fail(f"{type(error).__name__}: {error} (the step's log has the traceback)")
        return 1
    return 0


def _run(name: str) -> Outputs:
    """Three settings are every step's: `force` and `look_only` for its workspace, and `packages` to import from."""
    settings = json.loads(os.environ.get(SETTINGS_VARIABLE, "{}"))
    modes = {mode: settings.pop(mode, False) for mode in ("force", "look_only")}
    workspace, packages = Workspace.from_environment(**modes), settings.pop("packages", None)
    step = load_step(name, settings | find_step(name).own({"packages": packages}))
    if packages:
        use_packages(workspace, packages)
    try:
        with explaining_no_room(workspace.root / HOME):
            outputs: Outputs = step.run(workspace)
    except NotMadeYet as missing:
        say("There is nothing to reuse, so the next job will do this step.")
        return {"cached": False, **check_fit(workspace, missing)}
    return outputs


def _fail(message: str, *, bad_input: bool = False) -> None:
    message = redact(message)
    print(f"error: {message}\n", end="", file=sys.stderr, flush=True)
    report_error(message, bad_input=bad_input)
