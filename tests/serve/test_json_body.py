import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from instanter import InputError
from instanter.serve.json_body import read_frame
from tests.serve.fakes import http, json_request

FRAME = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)


def file_of(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


PNG = file_of(Image.fromarray(FRAME))


def text(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    "value",
    [
        FRAME.tolist(),
        text(PNG),
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/png;base64," + text(PNG),
        text(file_of(Image.fromarray(FRAME).convert("RGBA"))),
    ],
    ids=["lists", "plain", "wrapped", "url-safe", "data URL", "alpha"],
)
def test_the_spellings_of_a_frame(value):
    frame = read_frame(value, "camera")
    assert frame.dtype == np.uint8 and (frame == FRAME).all()


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    frame = read_frame(text(file_of(Image.new("RGB", (10, 8), "red"), "JPEG", exif=exif)), "camera")
    assert frame.shape == (10, 8, 3) and np.abs(frame - np.array([255, 0, 0])).max() < 3


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("front.png", "a PNG or JPEG file in base64"),
        (text(PNG[:100]), "a PNG or JPEG file in base64"),
        (text(file_of(Image.fromarray(FRAME), "BMP")), "a PNG or JPEG file in base64"),
        (text(file_of(Image.new("I;16", (4, 4)))), "got mode I;16, with more than 8 bits"),
        (text(file_of(Image.new("1", (5000, 5000)))), "pixels, got 5000x5000"),
        ([[[0, 1, 256]]], "from 0 to 255, got 0 to 256"),
        ([[[0, 1, 2], [3]]], "an array of numbers"),
    ],
    ids=range(7),
)
def test_what_is_not_a_frame(value, error):
    with pytest.raises(InputError, match=error):
        read_frame(value, "camera")


def test_bad_bodies_get_a_status_and_a_reason(serve):
    url, good = serve(max_message_mb=3), json.dumps(json_request())
    for body, status, error in [
        (b"", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b'{"prompt": "a", "prompt": "b"}', 400, "the key 'prompt' twice"),
        (good.replace("prompt", "\\ud800"), 400, "is unknown"),
        (b"0," * 1_000_001, 400, "more than 1000000 values"),
        (bytes(3_000_001), 413, "over the limit of 3 MB"),
        (iter([bytes(1_000_000)] * 4), 413, "over the limit of 3 MB"),
    ]:
        reply = http("POST", url, "/infer", content=body)
        assert reply.status_code == status and error in reply.json()["error"]
    assert http("POST", url, "/infer", content=good.encode("utf-8-sig")).json()["actions"] == [[1, 0]] * 3
