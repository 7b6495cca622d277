import pytest
from websockets.exceptions import InvalidStatus

from instanter import InputError
from instanter.serve import Settings
from instanter.serve.access import check_access
from instanter.serve.refusal import Refusal
from tests.serve.fakes import http, json_request, request


def test_the_key_guards_everything_but_health_and_metrics(serve, join):
    url, key = serve(api_key="secret"), {"Authorization": "Api-Key secret"}
    for headers in ({}, {"Authorization": "Api-Key secre"}, {"Authorization": "secret"}):
        with pytest.raises(InvalidStatus, match="401"):
            join(url, additional_headers=headers)
        assert http("POST", url, "/infer", json=json_request(), headers=headers).status_code == 401
        assert http("GET", url, "/spec", headers=headers).status_code == 401
    assert [http("GET", url, path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    assert "actions" in join(url, additional_headers=key).ask(request())
    assert "actions" in http("POST", url, "/infer", json=json_request(), headers=key).json()


def test_a_web_page_cannot_drive_it(policy, serve, join):
    url = serve()
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        with pytest.raises(InvalidStatus, match="403"):
            join(url, origin=origin)
        assert http("POST", url, "/infer", json=json_request(), headers={"Origin": origin}).status_code == 403
    assert policy.batches.empty()
    assert "actions" in join(url, origin=url.replace("ws", "http", 1)).ask(request())


def test_a_name_that_was_pointed_at_this_machine_is_another_origin():
    with pytest.raises(Refusal, match="web pages"):
        check_access({"origin": "http://example.com:8000", "host": "example.com:8000"}, None)


@pytest.mark.parametrize(
    "wrong",
    [
        {"api_key": ""},
        {"api_key": "a b"},
        {"host": ""},
        {"port": 70000},
        {"max_batch": 0},
        {"max_message_mb": float("nan")},
    ],
    ids=str,
)
def test_settings_are_checked(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Settings(**wrong)


def test_it_listens_on_loopback_and_names_a_port_that_is_taken(serve):
    address, _, port = serve().rpartition(":")
    assert address == "ws://127.0.0.1"
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1, port {port}"):
        serve(port=int(port))
