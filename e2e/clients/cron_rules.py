"""Compares the firings of seeded random rules with those of cronsim, which follows Debian's cron."""

import itertools
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import rest
from cronsim import CronSim, CronSimError

FIELDS = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 7)]
NAMES = {
    3: ["", *["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]],
    4: ["sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun"],
}
# Each with days on which its clocks changed. They are past, so all versions of the zone data agree.
CHANGES = {
    "UTC": ["2024-02-28", "2024-12-31"],
    "America/New_York": ["2024-03-10", "2024-11-03"],
    "Europe/London": ["2024-03-31", "2024-10-27"],
    "America/Havana": ["2024-03-10", "2024-11-03"],
    "Australia/Sydney": ["2024-04-06", "2024-10-05"],
    "Asia/Kathmandu": ["2024-06-30"],
}
rng = random.Random(8)


def item(field: int) -> str:
    low, high = FIELDS[field]
    # Clocks change in the small hours.
    first, last = sorted(rng.sample(range(low, 4 if field == 1 and rng.random() < 0.7 else high + 1), 2))
    name = NAMES[field][first] if field in NAMES else first
    return rng.choice([f"{first}", f"{name}", f"{first}-{last}", f"{first}-{last}/{rng.randint(1, 9)}"])


def text(field: int) -> str:
    if rng.random() < (0.25 if field < 2 else 0.7):
        return rng.choice(["*", "*", f"*/{rng.randint(1, 7)}"])
    return ",".join(item(field) for _ in range(rng.randint(1, 3)))


compared = 0
for _ in range(1500):
    rule, zone = " ".join(text(field) for field in range(5)), rng.choice(list(CHANGES))
    after = datetime.fromisoformat(rng.choice(CHANGES[zone])).replace(tzinfo=UTC)
    after += timedelta(minutes=rng.randint(-24 * 60, 18 * 60))
    try:
        firings = CronSim(rule, after.astimezone(ZoneInfo(zone)))
    except CronSimError:
        continue
    expected = [time.astimezone(UTC) for time in itertools.islice(firings, 6)]
    if len(expected) == 6 and expected[-1].year < 2026:
        found = rest.get("/cron-preview", rule=rule, zone=zone, after=after.isoformat(), count=6)["items"]
        assert [datetime.fromisoformat(time) for time in found] == expected, (
            rule,
            zone,
            after,
            found,
            expected,
        )
        compared += 1
assert compared > 1000, compared
