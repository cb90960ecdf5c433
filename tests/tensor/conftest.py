import pytest
from support.tensors import PROTOCOLS


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
