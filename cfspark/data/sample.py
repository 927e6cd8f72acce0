"""A synthetic year of film ratings for the demo. Each user prefers two genres."""

import csv
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np

_USER_COUNT = 1200
_FILMS_PER_GENRE = 50
_TIME_RANGE = np.array(["2024-01-01", "2025-01-01"], dtype="datetime64[s]").astype(np.int64)

# A title is one of its genre's prefixes followed by one of its suffixes.
_TITLE_PARTS = {
    "Action": (
        "Operation, Codename, Strike Force, Target:, Task Force, Project, Red Alert:, Mission",
        "Viper, Ironclad, Sandstorm, Warhawk, Flashfire, Deadbolt, Scorpion, Thunderhead",
    ),
    "Animation": (
        "Pip and, Milo and, Juniper and, Otto and, Tilly and, Bramble and, Nori and, Wobble and",
        "the Moon Kite, the Paper Whale, the Lost Mitten, the Cloud Farm, the Tiny Dragon, "
        "the Button King, the Snow Bees, the Jam Thief",
    ),
    "Comedy": (
        "My Accidental, The Worst, Our Borrowed, A Very Awkward, The Part-Time, My Imaginary, "
        "The Backup, Another Useless",
        "Butler, Honeymoon, Landlord, Reunion, Best Man, Road Trip, Dentist, Llama",
    ),
    "Crime": (
        "The Lisbon, The Dockside, The Velvet, The Casino, The Back-Alley, The Sapphire, "
        "The Crooked, The Night-Train",
        "Alibi, Heist, Informant, Ledger, Racket, Witness, Ransom, Forgery",
    ),
    "Horror": (
        "Whispers in, The Thing in, Do Not Enter, Buried in, It Waits in, Screams from, "
        "The Curse of, No Way out of",
        "the Cellar, the Marsh, Ward Nine, the Old Mill, Crow Hollow, the Crypt, the Attic, "
        "Gallows Wood",
    ),
    "Romance": (
        "Letters from, A Kiss in, Meet Me in, One Spring in, Last Waltz in, Two Hearts in, "
        "Roses from, A Promise in",
        "Porto, Trieste, Kyoto, Bruges, Seville, Avignon, Galway, Lucerne",
    ),
    "Sci-Fi": (
        "Signal from, Exiles of, Last Orbit of, The Androids of, Voyage to, The Rings of, "
        "Clones of, Starfall on",
        "Kepler Nine, Callisto, Tau Ceti, Outpost Zero, Proxima, Enceladus, Vega Prime, Triton",
    ),
    "Western": (
        "Showdown at, Riders of, The Marshal of, Dust over, Stagecoach to, Six Guns for, "
        "Outlaws of, Sundown at",
        "Coyote Gap, Dry Fork, Mule Creek, Copper Mesa, Fort Sorrow, Buzzard Flats, Tin Gulch, "
        "Cinder Pass",
    ),
}


def write_sample(directory: Path) -> tuple[Path, Path]:
    """Write ratings.csv and items.csv, which are deterministic, and return their paths."""
    rng = np.random.default_rng(0)
    films = _generate_films(rng)
    ratings = _generate_ratings(rng, [genre for _, _, genre in films])
    directory.mkdir(parents=True, exist_ok=True)
    return (
        _write_csv(directory / "ratings.csv", ("user", "item", "rating", "time"), ratings),
        _write_csv(directory / "items.csv", ("item", "title", "genres"), films),
    )


def _generate_films(rng: np.random.Generator) -> list[tuple[int, str, str]]:
    films: list[tuple[str, str]] = []
    for genre, (prefixes, suffixes) in _TITLE_PARTS.items():
        titles = [" ".join(words) for words in product(prefixes.split(", "), suffixes.split(", "))]
        films += [
            (titles[index], genre) for index in rng.permutation(len(titles))[:_FILMS_PER_GENRE]
        ]
    rng.shuffle(films)
    return [(item, title, genre) for item, (title, genre) in enumerate(films, start=1)]


def _generate_ratings(rng: np.random.Generator, genres: list[str]) -> list[list[int]]:
    """Rows of user, item, rating and time, oldest first."""
    genre = np.unique(genres, return_inverse=True)[1]
    genre_affinities = np.zeros(len(_TITLE_PARTS))
    genre_affinities[:2] = 1.0, 0.7
    affinity = rng.permuted(np.tile(genre_affinities, (_USER_COUNT, 1)), axis=1)[:, genre]
    log_popularity = -np.log(rng.permutation(len(genre)) + 6)

    # The top n after Gumbel noise are n draws without replacement, in proportion to exp(utility).
    utility = 3.5 * affinity + log_popularity + rng.gumbel(size=affinity.shape)
    rank = (-utility).argsort(axis=1).argsort(axis=1)
    rating_counts = 8 + rng.lognormal(2.95, 0.75, size=(_USER_COUNT, 1))
    user, item = np.nonzero(rank < rating_counts.round())

    item_bias, user_bias = rng.normal(0, 0.45, len(genre)), rng.normal(0, 0.35, _USER_COUNT)
    mean_rating = 2.7 + 1.3 * affinity[user, item] + item_bias[item] + user_bias[user]
    rating = rng.normal(mean_rating, 0.6).round().clip(1, 5).astype(np.int64)
    time = rng.integers(_TIME_RANGE[0], _TIME_RANGE[1], len(user))
    return np.column_stack([user + 1, item + 1, rating, time])[time.argsort(kind="stable")].tolist()


def _write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    return path
