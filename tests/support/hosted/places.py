"""The hosted providers as tests use them: at their stand-ins, or with `--real-service NAME` at the vendor."""

import contextlib
import os
import re

import pytest

from sandlot_server.sandboxes import vendors
from tests.support import hosted

_SETTINGS = re.compile(r"(E2B|DAYTONA|BOXD|VERCEL|FREESTYLE|KUBERNETES|OTEL)_.*|KUBECONFIG|.*_PROXY", re.I)


@contextlib.contextmanager
def pointed_at(cloud):
    """SDKs also read this process's variables, so for the while it has the stand-in's and no others."""
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(_SETTINGS.fullmatch, list(os.environ)):
            patch.delenv(name)
        for name, value in cloud.environ.items():
            patch.setenv(name, value)
        try:
            yield cloud
        finally:
            cloud.clear()


@contextlib.contextmanager
def stand_ins():
    """Gives a function that starts each on first use."""
    with contextlib.ExitStack() as stack:
        started = {}

        def get(name):
            if name not in started:
                started[name] = stack.enter_context(hosted.stand_in(name))
            return started[name]

        yield get


def real_environ(name):
    variables = getattr(vendors, name.upper()).variables
    if unset := [variable for variable in variables if not os.environ.get(variable)]:
        pytest.fail(f"--real-service {name} needs {', '.join(unset)}", pytrace=False)
    return {variable: os.environ[variable] for variable in variables}
