import pytest

from durabbit.connection.fleet import BEFORE_BUILDS
from durabbit.connection.routes import Route, nobody_among
from durabbit.ports.store import StoredBuild
from durabbit.worker.builds.takers import takers

A, B, C = (StoredBuild(name, at, at) for at, name in enumerate("abc", 1))
PROMOTED = StoredBuild("b", 2, 4)


@pytest.mark.parametrize(
    ("live", "caller", "left", "expected"),
    [
        ([C, B, A, BEFORE_BUILDS], B, "", ["c", "b"]),
        ([C, B, A, BEFORE_BUILDS], BEFORE_BUILDS, "", ["c", "b", "a", ""]),
        ([B, A, BEFORE_BUILDS], C, "", ["b", "a"]),
        ([BEFORE_BUILDS], C, "", [""]),
        ([C, A], B, "c", ["a"]),
        ([C, A, BEFORE_BUILDS], B, "ca", []),
        ([C, BEFORE_BUILDS], BEFORE_BUILDS, "c", [""]),
        ([PROMOTED, C, A], C, "", ["c"]),
        ([PROMOTED, C, A], PROMOTED, "", ["b"]),
        ([C, A], PROMOTED, "", ["c"]),
    ],
)
def test_who_takes_a_task(live, caller, left, expected):
    assert takers(live, caller, set(left)) == expected


@pytest.mark.parametrize("build", [None, "v1.2:a", nobody_among(["a"])])
def test_a_reserved_route_keeps_its_name_its_limiter_and_its_queue(build):
    route = Route.parse(str(Route("shop", "gpu", "limited", "a/b@c", build)))
    assert (route.build, route.limiter, route.transport_queue) == (build, "shop/a/b@c", "gpu.activities")
    assert str(route.announced) == "shop/gpu/activities/a/b@c"
