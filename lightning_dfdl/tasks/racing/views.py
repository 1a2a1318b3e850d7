"""The 16 x 16 view of the road: the share of each cell that is road, with the car near the bottom, pointing up."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter
from scipy.ndimage import map_coordinates

from lightning_dfdl.tasks.racing.simulator import HALF_WIDTH, Simulator

SIZE = 16
CELL_WIDTH, CELL_HEIGHT = 3.85, 2.57  # in track units: 6 x 5 pixels of the stock frame, down to its dashboard
RIGHT, AHEAD = (
    grid.ravel()
    for grid in np.meshgrid((np.arange(SIZE) - 7.5) * CELL_WIDTH, 37.0 - (np.arange(SIZE) + 0.5) * CELL_HEIGHT)
)
_PIXELS_PER_UNIT = 2.0
_MARGIN = 8.0


class RasterView:
    """Draws the track once, and samples the view from that picture."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        tiles = simulator.tiles()
        # Pillow fills every pixel that an edge touches, which would widen the road by a pixel.
        tiles += (tiles[:, [1, 0, 3, 2]] - tiles) * 0.5 / (_PIXELS_PER_UNIT * 2 * HALF_WIDTH)
        self._left, self._bottom = tiles.min(axis=(0, 1)) - _MARGIN
        corners = (tiles - (self._left, self._bottom)) * _PIXELS_PER_UNIT
        width, height = (corners.max(axis=(0, 1)) + _MARGIN * _PIXELS_PER_UNIT).astype(int)
        image = Image.new("L", (width, height))
        draw = ImageDraw.Draw(image)
        for tile in corners:
            draw.polygon(tile.ravel().tolist(), fill=255)
        blur = ((CELL_WIDTH + CELL_HEIGHT) / 2 * _PIXELS_PER_UNIT - 1) / 2
        self._road = np.asarray(image.filter(ImageFilter.BoxBlur(blur)))
        self._cells = np.stack([RIGHT, AHEAD, np.ones(SIZE * SIZE)]) * _PIXELS_PER_UNIT

    def __call__(self) -> NDArray[np.float64]:
        x, y, angle = self._simulator.pose()
        cos, sin = math.cos(angle), math.sin(angle)
        places = np.array([[sin, cos, y - self._bottom], [cos, -sin, x - self._left]]) @ self._cells
        pixels = np.ravel_multi_index(tuple(places.astype(np.intp)), self._road.shape, mode="clip")
        return np.asarray(self._road.take(pixels) / 255)


class PixelView:
    """Reads the same view from the stock environment's own 96 x 96 frame."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        across, along = (grid.ravel() for grid in np.meshgrid(*[(np.arange(6) - 2.5) / 6] * 2))
        self._right, self._ahead = RIGHT[:, None] + across * CELL_WIDTH, AHEAD[:, None] + along * CELL_HEIGHT
        self._beside_the_car = (np.abs(self._right) > 2.2) | (np.abs(self._ahead) > 3.2)

    def __call__(self) -> NDArray[np.float64]:
        red, green, _ = np.moveaxis(self._simulator.pixels.astype(np.float64), 2, 0)
        # Road is grey (102), grass has 102 more green or over, and kerbs have 153 more red.
        road = np.clip(1.05 - np.abs(green - 104) / 95 - np.abs(red - 104) / 150, 0, 1)
        seen = map_coordinates(road, self._simulator.pixel_of(self._right, self._ahead), order=1, mode="nearest")
        return np.asarray(np.average(seen, axis=1, weights=self._beside_the_car))
