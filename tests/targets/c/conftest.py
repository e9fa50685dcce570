import pytest

from policyport.runtime.c.compiler import find_compiler
from policyport.spec.errors import InputError


@pytest.fixture(scope="session")
def c_compiler():
    try:
        return find_compiler()
    except InputError as error:
        pytest.skip(str(error))
