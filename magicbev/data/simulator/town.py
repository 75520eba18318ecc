"""A random town: its roads, its map, and everything in it that stands still."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from magicbev.data.simulator.models import KINDS, THING
from magicbev.scene.bev_map import MapShapes
from magicbev.scene.classes import DEFAULT_SIZES
from magicbev.scene.roads import LANE_WIDTH, WALKWAY_WIDTH, Junction, Road, RoadNetwork

MAIN_ROAD_LENGTH = 600
_SIDE_ROAD_LENGTH = 260


def _palette(codes: str) -> np.ndarray:
    return np.array([list(bytes.fromhex(code)) for code in codes.split()]) / 255


_PAINT = _palette("eeeeea d9dbde a9aeb5 5d636b 26282d c62f2c 8e1f2b 2757b8 1d3563 4fa3d1 2f7d4f e0b33a")
_BRIGHT = _palette("d8362f 2463c9 1f9a62 e9862a 8746b0 1ba3b0 df5d93")
_PALE = _palette("f0efe9 dfe2e4 e6dcc3")
_TROUSERS = _palette("22304d 26262b 5a5044 3d5a85")
_WALLS = _palette("e4d5b7 d9b78f b9705a c9cdd2 e9e4da 9db0bd d9a58b a8b59a")
_LEAVES = _palette("4c8a3c 3b7a40 6b9a3a 5a9448")
_COLOURS = {
    "truck": (_PAINT, _PALE),
    "bus": (_BRIGHT, _PALE),
    "trailer": (_BRIGHT * 0.7, _PALE),
    "motorcycle": (_BRIGHT, _TROUSERS),
    "bicycle": (_BRIGHT, _BRIGHT),
    "pedestrian": (np.r_[_BRIGHT, _PALE], _TROUSERS),
    "building": (_WALLS, _WALLS * 0.6),
    "tree": (_LEAVES, _LEAVES * 1.15),
}
_SIZES = dict(zip(KINDS, [*DEFAULT_SIZES, (1, 1, 1), (5, 5, 7), (0.6, 0.6, 5.5)], strict=True))
_SIZES |= {"bicycle": (1.7, 0.6, 1.6), "trailer": (10.5, 2.6, 3.7), "bus": (11.0, 2.7, 3.4)}

# Per district: the share of plots that are built on, their height in floors, and metres between trees.
DISTRICTS = {"downtown": (0.95, (3, 8), 40.0), "suburb": (0.7, (1, 3), 16.0), "park": (0.1, (1, 3), 9.0)}
_KERBSIDE = {"car": 0.64, "truck": 0.1, "trailer": 0.09, "bus": 0.02, "worksite": 0.15}
_PAVEMENT = {"pedestrian": 0.62, "bicycle": 0.16, "motorcycle": 0.1, "traffic_cone": 0.12}


def pick(rng: np.random.Generator, shares: dict[str, float]) -> str:
    """A key of `shares`, drawn by its value."""
    return list(shares)[np.searchsorted(np.cumsum(list(shares.values())), rng.random() * sum(shares.values()))]


def new_thing(rng: np.random.Generator, name: str) -> np.ndarray:
    """One `THING` of a random size and colours, not yet placed."""
    size = np.multiply(_SIZES[name], rng.uniform(0.9, 1.08) * rng.uniform(0.95, 1.05, 3))
    colours = [palette[rng.integers(len(palette))] for palette in _COLOURS.get(name, (_PAINT, _PAINT))]
    return np.array((KINDS.index(name), (0, 0), 0, size, colours), dtype=THING)


def footprints(things: np.ndarray) -> np.ndarray:
    """(N, 4, 2) corners on the ground."""
    cos, sin = np.cos(things["yaw"]), np.sin(things["yaw"])
    axes = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1) * things["size"][:, :2, None] / 2
    return things["position"][:, None] + np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) @ axes


@dataclass(frozen=True, eq=False)
class Town:
    """`parked` are labelled objects and `scenery` is not; both are arrays of `THING`."""

    network: RoadNetwork
    shapes: MapShapes
    district: str
    parked: np.ndarray
    scenery: np.ndarray

    @classmethod
    def random(cls, rng: np.random.Generator, density: float) -> "Town":
        """A winding main road with side roads. `density` scales the number of objects."""
        network = _network(rng)
        district = pick(rng, {"downtown": 0.4, "suburb": 0.4, "park": 0.2})
        layers = {name: list(shapes) for name, shapes in network.layers.items()}
        parked, scenery, lots = [], [], []
        for index, road in enumerate(network.roads):
            for start, stop in network.blocks(index):
                for sign in (-1, 1):
                    verge = _Verge(rng, road, start, stop, sign, facing=sign * network.side)
                    parked += [*verge.kerbside(density), *verge.pavement(density)]
                    scenery += [*verge.buildings(district), *verge.trees(district), *verge.lamps()]
                    if index == 0 and stop - start > 70 and rng.random() < 0.22:
                        lot, cars = verge.car_park(density)
                        lots.append(lot)
                        parked += cars
        layers["drivable_area"] += lots
        layers["carpark_area"] += lots

        things = np.array(scenery, dtype=THING)
        paved = shapely.union_all(layers["drivable_area"])
        walked = shapely.union_all([paved, *layers["walkway"]])
        shapely.prepare([paved, walked])
        is_building = things["kind"] == KINDS.index("building")
        in_the_way = np.where(
            is_building,
            shapely.intersects(walked, shapely.polygons(footprints(things))),
            shapely.contains_xy(paved, things["position"]),
        )
        return cls(network, MapShapes(layers), district, np.array(parked, dtype=THING), things[~in_the_way])


def _network(rng: np.random.Generator) -> RoadNetwork:
    def layout() -> dict[str, Any]:
        return {"lanes": int(rng.integers(1, 3)), "shoulder": 3.2 if rng.random() < 0.7 else 0.4}

    crossings = np.cumsum([rng.integers(170, 330), *rng.integers(95, 170, 2)])
    crossings = crossings[crossings < MAIN_ROAD_LENGTH - 60]
    stations = np.arange(MAIN_ROAD_LENGTH + 1)
    # The heading swings within limits, so that the road never meets itself or a side road twice.
    swing, wavelength = rng.choice([0, 0.2, 0.35, 0.5]), rng.uniform(150, 300)
    headings = swing * np.sin(2 * np.pi * (stations / wavelength + rng.random()))
    base = rng.uniform(-np.pi, np.pi)
    roads = [Road.through((0, 0), base + headings[0], np.gradient(headings), 0, **layout())]
    junctions = []
    for station in crossings:
        heading = base + np.pi / 2 + rng.uniform(-0.1, 0.1)
        curvature = np.full(_SIDE_ROAD_LENGTH + 1, rng.uniform(-1, 1) / 900)
        junctions.append(Junction((0, len(roads)), (station, _SIDE_ROAD_LENGTH // 2)))
        roads.append(Road.through(roads[0].at(station), heading, curvature, _SIDE_ROAD_LENGTH // 2, **layout()))
    return RoadNetwork(roads, junctions, side=-1 if rng.random() < 0.65 else 1)


@dataclass(frozen=True)
class _Verge:
    """One side (`sign`) of one block. `facing` is 1 where its traffic runs with the stations."""

    rng: np.random.Generator
    road: Road
    start: float
    stop: float
    sign: int
    facing: int

    def place(self, thing: np.ndarray, station: float, beyond_kerb: float, turn: float = 0.0) -> np.ndarray:
        thing["position"] = self.road.at(station, self.sign * (self.road.half_width + beyond_kerb))
        thing["yaw"] = self.road.heading(station) + turn + (np.pi if self.facing < 0 else 0)
        return thing

    def stations(self, least: float, mean: float) -> np.ndarray:
        stations = self.start + np.cumsum(least + self.rng.exponential(mean, 200))
        return stations[stations < self.stop - least]

    def kerbside(self, density: float) -> Iterator[np.ndarray]:
        """Parked vehicles and worksites, where there is a parking strip."""
        station, middle = self.start + 4, -self.road.shoulder / 2
        while (
            self.road.shoulder >= 2 and (station := station + 1.2 + self.rng.exponential(17 / density)) < self.stop - 26
        ):
            name = pick(self.rng, _KERBSIDE)
            if name != "worksite":
                thing = new_thing(self.rng, name)
                length = thing["size"][0]
                yield self.place(thing, station + length / 2, middle + 0.1, self.rng.normal(0, 0.08) / length)
                station += length
                continue
            for step in range(self.rng.integers(2, 5)):
                yield self.place(
                    new_thing(self.rng, "traffic_cone"), station + 1.5 * step, middle + self.rng.uniform(-1, 1)
                )
            for step in range(self.rng.integers(2, 4)):
                yield self.place(new_thing(self.rng, "barrier"), station + 7 + 3.1 * step, middle - 0.9, np.pi / 2)
            if self.rng.random() < 0.75:
                digger = new_thing(self.rng, "construction_vehicle")
                yield self.place(digger, station + 19, middle + 0.25, self.rng.choice([0, np.pi]))
            station += 23

    def pavement(self, density: float) -> Iterator[np.ndarray]:
        """People and things by the kerb, clear of those who walk further in."""
        for station in self.stations(2.5, 58 / density):
            name = pick(self.rng, _PAVEMENT)
            turn = self.rng.normal(0, 0.15) if "cycle" in name else self.rng.uniform(-np.pi, np.pi)
            yield self.place(new_thing(self.rng, name), station, 1.15, turn)

    def car_park(self, density: float) -> tuple[shapely.Polygon, list[np.ndarray]]:
        start, inner = self.rng.uniform(self.start + 20, self.stop - 48), self.road.half_width + WALKWAY_WIDTH
        lot = self.road.strip(start, start + 28, self.sign * inner, self.sign * (inner + 3 * LANE_WIDTH))
        cars = [
            self.place(new_thing(self.rng, "car"), station, WALKWAY_WIDTH + 4, self.rng.choice([-1, 1]) * np.pi / 2)
            for station in np.arange(start + 2.5, start + 26, 3.2)
            if self.rng.random() < 0.6 * density
        ]
        return lot, cars

    def buildings(self, district: str) -> Iterator[np.ndarray]:
        share, floors, _ = DISTRICTS[district]
        station = self.start + 2
        while station + (length := self.rng.uniform(12, 28)) < self.stop:
            if self.rng.random() < share:
                thing, depth = new_thing(self.rng, "building"), self.rng.uniform(10, 16)
                thing["size"] = length, depth, 3.4 * self.rng.integers(floors[0], floors[1] + 1) + 0.5
                yield self.place(thing, station + length / 2, WALKWAY_WIDTH + self.rng.uniform(4, 9) + depth / 2)
            station += length + self.rng.uniform(1, 7)

    def trees(self, district: str) -> Iterator[np.ndarray]:
        for station in self.stations(5, DISTRICTS[district][2]):
            thing = new_thing(self.rng, "tree")
            thing["size"] *= self.rng.uniform(0.9, 1.3)
            setback = self.rng.uniform(1, 22 if district == "park" else 1.8)
            yield self.place(thing, station, WALKWAY_WIDTH + setback, self.rng.uniform(-np.pi, np.pi))

    def lamps(self) -> Iterator[np.ndarray]:
        for station in np.arange(self.start + 10 + 8 * self.sign, self.stop, 34):
            yield self.place(new_thing(self.rng, "street_lamp"), station, 0.35)
