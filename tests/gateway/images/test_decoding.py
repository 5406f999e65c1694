"""Files as people send them, and each processor against transformers' own."""

import io
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from splitserve.client import image_url
from splitserve.errors import InvalidRequestError, StartupError
from splitserve.gateway.images.decoding import decoded
from splitserve.gateway.images.processors import load_processor
from splitserve.gateway.schema.images import text_bytes
from splitserve.models.config import load_vision_spec
from tests.support.preprocessors import request_memory
from tests.support.prompts import prose
from tests.support.vision import hf_processor, noise, save_seeing

ORANGE = 250, 120, 10


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decode(data, max_pixels=10**6):
    with decoded(data, "here", max_pixels) as image:
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)


def plain(mode, colour):
    return Image.new(mode, (9, 5), colour)


FILES = {
    **{
        kind: (file_of(plain("RGB", ORANGE), kind), ORANGE)
        for kind in ("PNG", "JPEG", "WEBP", "GIF")
    },
    "animated": (
        file_of(plain("RGB", ORANGE), "GIF", save_all=True, append_images=[plain("RGB", 0)]),
        ORANGE,
    ),
    "alpha": (file_of(plain("RGBA", (0, 0, 0, 51))), (204, 204, 204)),
    "grey with alpha": (file_of(plain("LA", (0, 0))), (255, 255, 255)),
    "transparent palette": (file_of(plain("P", 0), "GIF", transparency=0), (255, 255, 255)),
    "grey": (file_of(plain("L", 77), "JPEG"), (77, 77, 77)),
    "one bit": (file_of(plain("1", 1)), (255, 255, 255)),
    "16 bits": (file_of(plain("I;16", 0x8000)), (128, 128, 128)),
    "16 bits, clear": (file_of(plain("I;16", 9), transparency=9), (255, 255, 255)),
    "faulty EXIF": (file_of(plain("RGB", ORANGE), exif=b"junk" * 9), ORANGE),
    "CMYK": (file_of(plain("RGB", ORANGE).convert("CMYK"), "JPEG"), ORANGE),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_has_its_colour(name):
    data, colour = FILES[name]
    assert np.abs(decode(data) - colour).max() <= 4


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    picture = Image.new("RGB", (64, 32), "black")
    picture.paste("white", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = decode(file_of(picture, kind, exif=exif))
    assert pixels.shape == (64, 32, 3)
    assert pixels[:30].min() > 240 and pixels[34:].max() < 15


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_does(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(noise(5, 3), exif=exif)
    assert np.array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_limits_are_checked_before_decoding():
    header = file_of(noise(1000, 1000))[:200]
    with pytest.raises(InvalidRequestError, match="here: has 1000 by 1000 pixels"):
        decode(header, max_pixels=999_999)
    with pytest.raises(InvalidRequestError, match="a side may have"):
        decode(file_of(Image.new("1", (1, 70000))))
    with request_memory(5), pytest.raises(InvalidRequestError, match="--request-memory"):
        decode(header)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_decoded_or_named():
    rng = random.Random(0)
    for data, _ in list(FILES.values()) * 40:
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            decode(bytes(damaged))
        except InvalidRequestError as error:
            assert error.field == "here"
    with pytest.raises(InvalidRequestError, match="is not a PNG"):
        decode(file_of(plain("RGB", 0), "TIFF"))


@pytest.fixture(scope="module", params=["idefics3", "gemma3", "gemma4", "qwen3_vl"])
def model(request, tmp_path_factory):
    folder = save_seeing(request.param, tmp_path_factory.mktemp("seeing"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def load(overrides=None):
        return load_processor(folder, load_vision_spec(folder), tokenizer, overrides)

    return SimpleNamespace(family=request.param, load=load, processor=load())


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (3, 3), (30000, 2), (1, 9000), (333, 777)])
def test_any_shape_becomes_tiles_that_the_tower_takes(model, size):
    spec = model.processor.spec
    cut = model.processor.cut(Image.new("RGB", size, ORANGE))
    assert cut.markup.count(model.processor.image_token) == len(cut.tiles)
    for tile in cut.tiles:
        height, width = (side / spec.token_pixels for side in tile.shape[:2])
        assert height.is_integer() and width.is_integer()
        assert 0 < height * width <= spec.max_tile_tokens
        assert ORANGE in map(tuple, tile.reshape(-1, 3)) or max(size) > 1000


def test_a_wrong_setting_is_named(model):
    with pytest.raises(StartupError, match="no setting sise"):
        model.load('{"sise": 3}')


@pytest.mark.parametrize("model", ["gemma3"], indirect=True)
def test_pan_and_scan_has_the_text_of_transformers(model):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    settings |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
    picture = noise(150, 50)
    whole = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
    own = SimpleNamespace(full_image_sequence=whole, boi_token="<start_of_image>")
    inputs = hf_processor("gemma3")([picture], **settings)
    markup = transformers.Gemma3Processor.replace_image_token(own, inputs, 0)
    assert model.load(json.dumps(settings)).cut(picture).markup == markup


def test_a_file_counts_as_little_work_and_text_as_much():
    body = image_url(noise(700, 700)).encode()
    assert text_bytes(body) < 0.04 * len(body)
    for text in prose(1, 40_000), "a" * 10**6, "12," * 10**5:
        assert text_bytes(text.encode()) == len(text)
