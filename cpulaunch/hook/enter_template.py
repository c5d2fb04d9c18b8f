"""Hand this Python over to the preload package. Whatever goes wrong, the template must not run the program."""

import os
import sys

from . import worker

_FAILED = 125


def enter() -> None:
    settings = worker.settings
    if settings.trial_of:
        os._exit(0 if os.getppid() == settings.trial_of else _FAILED)
    loaded_at_start = set(sys.modules)
    try:
        from .preload import template

        worker.pass_on(settings.replace(template_channel=0))  # A Python that a library starts is no template.
        template.run(settings.template_channel, loaded_at_start)
        worker.read_settings()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        worker.warn(f"--preload failed with {error!r}; start without it")
        os._exit(_FAILED)
