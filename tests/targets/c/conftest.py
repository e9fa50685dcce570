import pytest

from policyport.contract.errors import InputError
from policyport.runtime.c.compiler import find_compiler


@pytest.fixture(scope="session")
def c_compiler():
    try:
        return find_compiler()
    except InputError as error:
        pytest.skip(str(error))
