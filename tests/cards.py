"""Reading the HTML by which an object shows itself in a notebook."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
from PIL import Image


def decode_png(encoded):
    """RGBA from 0 to 1."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGBA")) / 255


class Card(HTMLParser):
    """Its `text`, the names of its `tags` and their attributes, and its `pictures` by caption."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.pictures = "", set(), {}
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.tags |= {tag, *attributes}
        if tag == "img":
            encoded = attributes["src"].removeprefix("data:image/png;base64,")
            self.pictures[attributes["alt"]] = decode_png(encoded)

    def handle_data(self, data):
        self.text += data
