//! When a cron rule fires, as a Vixie crontab would have it.
//!
//! The `cron` crate finds the next matching wall-clock time. By itself it counts Sunday as 1, requires both
//! day fields to match and mishandles daylight saving, so it gets only plain lists and sees no zone.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use jiff::tz::TimeZone;

use crate::names::shorten;
use crate::{Error, Result, Timestamp};

pub const AT_BOOT: &str = "@reboot";
pub const UTC: &str = "UTC";
const MAX_RULE_BYTES: usize = 1000;

const MACROS: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];

struct Field {
    what: &'static str,
    range: RangeInclusive<u32>,
    /// For the values from the start of the range.
    names: &'static [&'static str],
}

const FIELDS: [Field; 6] = [
    Field { what: "second", range: 0..=59, names: &[] },
    Field { what: "minute", range: 0..=59, names: &[] },
    Field { what: "hour", range: 0..=23, names: &[] },
    Field { what: "day of the month", range: 1..=31, names: &[] },
    Field {
        what: "month",
        range: 1..=12,
        names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
    },
    Field {
        what: "day of the week",
        range: 0..=7,
        names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"],
    },
];

impl Field {
    fn is_weekday(&self) -> bool {
        self.names.first() == Some(&"sun")
    }

    fn value(&self, text: &str) -> Result<u32, String> {
        let named = self.names.iter().position(|name| *name == text).map(|at| at as u32 + self.range.start());
        named.or(text.parse().ok()).filter(|value| self.range.contains(value)).ok_or_else(|| {
            let names =
                self.names.first().map(|name| format!(", or a name such as {name}")).unwrap_or_default();
            format!(
                "the {} must be from {} to {}{names}, not `{text}`",
                self.what,
                self.range.start(),
                self.range.end()
            )
        })
    }

    /// Weekdays are numbered as the `cron` crate has them, from 1 for Sunday.
    fn expand(&self, text: &str) -> Result<BTreeSet<u32>, String> {
        let mut values = BTreeSet::new();
        for item in text.split(',') {
            let (span, step) = item.split_once('/').map_or((item, None), |(span, step)| (span, Some(step)));
            let (first, last) = match (span.split_once('-'), step) {
                _ if span == "*" => self.range.clone().into_inner(),
                (Some((first, last)), _) => (self.value(first)?, self.value(last)?),
                (None, None) => (self.value(span)?, self.value(span)?),
                (None, Some(step)) => {
                    return Err(format!(
                        "a step needs a range, such as `{span}-{}/{step}`",
                        self.range.end()
                    ));
                }
            };
            let last = if self.is_weekday() && last == 0 && first > 0 { 7 } else { last };
            if first > last {
                return Err(format!("the range `{span}` runs backwards; write it as two"));
            }
            let step = step.map_or(Some(1), |step| step.parse().ok().filter(|step| *step > 0));
            let step = step.ok_or_else(|| format!("the step in `{item}` must be a number above zero"))?;
            values
                .extend((first..=last).step_by(step).map(|n| if self.is_weekday() { n % 7 + 1 } else { n }));
        }
        Ok(values)
    }
}

pub fn zone(name: &str) -> Result<TimeZone> {
    TimeZone::get(name.trim()).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        Error::invalid(format!(
            "{:?} is not an IANA time zone, such as Europe/Paris or UTC",
            shorten(name, 80)
        ))
    })
}

#[derive(Clone, Debug)]
pub struct Schedule {
    /// A time matches if it matches one of these. `@reboot` has none.
    patterns: Vec<cron::Schedule>,
    /// It names its minute and hour, so it fires once a day whatever the clocks do.
    is_fixed: bool,
    zone: TimeZone,
}

impl Schedule {
    pub fn new(rule: &str, zone_name: Option<&str>) -> Result<Self> {
        let zone = zone(zone_name.unwrap_or(UTC))?;
        Self::parse(&rule.trim().to_ascii_lowercase(), zone)
            .map_err(|why| Error::invalid(format!("cannot read the rule `{}`: {why}", shorten(rule, 80))))
    }

    fn parse(rule: &str, zone: TimeZone) -> Result<Self, String> {
        if rule == AT_BOOT {
            return Ok(Self { patterns: Vec::new(), is_fixed: false, zone });
        }
        if rule.len() > MAX_RULE_BYTES {
            return Err(format!("it is longer than {MAX_RULE_BYTES} bytes"));
        }
        let rule = MACROS.iter().find(|(name, _)| *name == rule).map_or(rule, |(_, fields)| fields);
        let mut texts: Vec<&str> = rule.split_whitespace().collect();
        match texts.len() {
            5 => texts.insert(0, "0"),
            6 => {}
            _ => {
                return Err(
                    "it takes five fields, six with the seconds first, or a word such as @daily".into()
                );
            }
        }
        let lists = FIELDS.iter().zip(&texts).map(|(field, text)| field.expand(text));
        let sets = lists.collect::<Result<Vec<_>, _>>()?;
        let lists: Vec<String> =
            sets.iter().map(|set| set.iter().map(u32::to_string).collect::<Vec<_>>().join(",")).collect();
        let is_starred = |at: usize| texts[at].starts_with('*');
        let (day, weekday) = (&*lists[3], &*lists[5]);
        let days = if is_starred(3) || is_starred(5) {
            vec![(day, weekday)]
        } else {
            vec![(day, "*"), ("*", weekday)]
        };
        let patterns = days.into_iter().map(|(day, weekday)| {
            let text = format!("{} {} {} {day} {} {weekday}", lists[0], lists[1], lists[2], lists[4]);
            text.parse::<cron::Schedule>().map_err(|error| error.to_string())
        });
        let schedule = Self {
            patterns: patterns.collect::<Result<_, _>>()?,
            is_fixed: !is_starred(1) && !is_starred(2),
            zone,
        };
        schedule.next_wall(0).map(|_| schedule).ok_or("no such day ever comes".into())
    }

    /// What the rule says, in English.
    pub fn words(&self) -> String {
        crate::rule_words::describe(&self.patterns)
    }

    pub fn is_at_boot(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Wall-clock times are seconds since 1970, as if the zone were UTC.
    fn next_wall(&self, after: i64) -> Option<i64> {
        let after = chrono::DateTime::from_timestamp(after, 0)?;
        self.patterns.iter().filter_map(|pattern| Some(pattern.after(&after).next()?.timestamp())).min()
    }

    /// The first firing after this time. It searches one stretch between changes of the clocks at a time.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let instant = |seconds: i64| jiff::Timestamp::from_second(seconds).ok();
        let offset_at = |seconds: i64| Some(i64::from(self.zone.to_offset(instant(seconds)?).seconds()));
        let mut start = time.0.max(0) / 1000 + 1;
        loop {
            let offset = offset_at(start)?;
            let mut passed = start + offset - 1;
            if self.is_fixed
                && let Some(change) = self.zone.preceding(instant(start + 1)?).next()
            {
                let change = change.timestamp().as_second();
                let shown_before = change + offset_at(change - 1)? - 1;
                // A time that the clocks jumped over fires as they land; one that they show again does not.
                if change == start && self.next_wall(shown_before)? <= passed {
                    return Some(Timestamp(start * 1000));
                }
                passed = passed.max(shown_before);
            }
            let firing = self.next_wall(passed)? - offset;
            match self.zone.following(instant(start)?).next().map(|change| change.timestamp().as_second()) {
                Some(change) if firing >= change => start = change,
                _ => return Some(Timestamp(firing * 1000)),
            }
        }
    }

    pub fn firings(&self, after: Timestamp) -> impl Iterator<Item = Timestamp> {
        let mut last = after;
        std::iter::from_fn(move || self.after(last).inspect(|next| last = *next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_listed_rules_fire_as_listed() {
        for line in include_str!("../cases/cron.tsv").lines().skip(1) {
            let cells: Vec<&str> = line.split('\t').collect();
            let schedule = Schedule::new(cells[0], Some(cells[1])).unwrap();
            let firings = schedule.firings(cells[2].parse().unwrap()).take(3).map(|at| at.to_string());
            assert_eq!(firings.collect::<Vec<_>>(), cells[3..], "{line}");
        }
    }

    #[test]
    fn other_spellings_mean_the_same() {
        let firings =
            |rule| Schedule::new(rule, None).unwrap().firings(Timestamp(0)).take(9).collect::<Vec<_>>();
        for (one, other) in
            [(" @DAILY ", "0 0 0 * * *"), ("0\t9  * * FRI-sun", "0 9 * * 0,5,6"), ("@weekly", "0 0 * * 7")]
        {
            assert_eq!(firings(one), firings(other));
        }
        assert_eq!(firings("*/20 * * * * *")[..2], [Timestamp(20_000), Timestamp(40_000)]);
        assert_eq!(firings("@reboot"), []);
    }

    #[test]
    fn a_malformed_rule_is_refused_with_the_cause() {
        for (rule, cause) in [
            ("* * * *", "five fields"),
            ("@often", "five fields"),
            ("60 * * * *", "minute must be from 0 to 59"),
            ("0 0 * * monday", "such as sun"),
            ("0 0 12 * * ?", "not `?`"),
            ("5/10 * * * *", "5-59/10"),
            ("*/0 * * * *", "above zero"),
            ("0 22-2 * * *", "backwards"),
            ("0 0 30 2 *", "no such day"),
            ("1,,2 * * * *", "not ``"),
        ] {
            let error = Schedule::new(rule, None).unwrap_err().message;
            assert!(error.contains(cause), "{error}");
        }
        assert!(Schedule::new("@daily", Some("CST")).unwrap_err().message.contains("IANA"));
    }
}
