import textwrap

import pytest
from support.simulated import run_python

_IMPORTS = "import os, threading\nfrom support.bare_client import *\n"


@pytest.fixture
def bare():
    """Run a snippet that uses `support.bare_client` on the simulator."""
    return lambda code, **options: run_python(_IMPORTS + textwrap.dedent(code), **options)
