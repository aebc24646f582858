//! A cron rule in English. It is made from the patterns that fire, so it cannot say something else.

use cron::{Schedule, TimeUnitSpec};

const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
/// More times of day than this are told by their parts.
const MAX_TIMES: usize = 6;

fn values(unit: &impl TimeUnitSpec) -> Vec<u32> {
    unit.iter().collect()
}

fn and(mut items: Vec<String>) -> String {
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

/// Three or more in a row are a range.
fn list(values: &[u32], name: impl Fn(u32) -> String) -> String {
    let runs = values.chunk_by(|one, next| one + 1 == *next).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{} to {}", name(*first), name(*last))],
        few => few.iter().copied().map(&name).collect(),
    });
    and(runs.collect())
}

/// "every 5 minutes", if the values divide their range evenly from 0.
fn every(values: &[u32], range: u32, unit: &str) -> Option<String> {
    let step = *values.get(1)?;
    let is_even = range.is_multiple_of(step) && values.iter().copied().eq((0..range).step_by(step as usize));
    is_even.then(|| if step == 1 { format!("every {unit}") } else { format!("every {step} {unit}s") })
}

fn time_of_day(pattern: &Schedule) -> (String, bool) {
    let (seconds, minutes, hours) =
        (values(pattern.seconds()), values(pattern.minutes()), values(pattern.hours()));
    if let [second] = seconds[..]
        && minutes.len() * hours.len() <= MAX_TIMES
    {
        let second = if second == 0 { String::new() } else { format!(":{second:02}") };
        let times = hours.iter().flat_map(|hour| {
            minutes.iter().map(|minute| format!("{hour:02}:{minute:02}{second}")).collect::<Vec<_>>()
        });
        return (format!("at {}", and(times.collect())), true);
    }
    let units = [(seconds, 60, "second"), (minutes, 60, "minute"), (hours, 24, "hour")];
    let (mut parts, mut repeats) = (Vec::<String>::new(), false);
    for (values, range, unit) in units.iter().skip_while(|(values, ..)| *values == [0]) {
        let (is_first, numbers) = (parts.is_empty(), list(values, |number| number.to_string()));
        match every(values, *range, unit) {
            Some(_) if repeats && values.len() == *range as usize => continue,
            Some(every) if is_first => parts.push(every),
            Some(every) if !repeats => parts.push(format!("past {every}")),
            _ => parts.push(format!("{} {unit} {numbers}", if is_first { "at" } else { "of" })),
        }
        repeats = every(values, *range, unit).is_some();
    }
    (parts.join(" "), false)
}

/// `None` is every day.
fn days(pattern: &Schedule) -> Option<String> {
    let (dates, mut weekdays) = (values(pattern.days_of_month()), values(pattern.days_of_week()));
    weekdays = weekdays.iter().map(|from_sunday| (from_sunday + 5) % 7).collect();
    weekdays.sort_unstable();
    let dates =
        (dates.len() < 31).then(|| format!("day {} of the month", list(&dates, |day| day.to_string())));
    let weekdays = (weekdays.len() < 7).then(|| list(&weekdays, |day| WEEKDAYS[day as usize].into()));
    dates
        .into_iter()
        .chain(weekdays)
        .reduce(|dates, weekdays| format!("{dates}, if that falls on {weekdays}"))
}

/// The patterns differ in their days alone, and a time matches if it matches one of them.
pub fn describe(patterns: &[Schedule]) -> String {
    let Some(first) = patterns.first() else { return "Once after each boot".into() };
    let ((time, is_daily), months) = (time_of_day(first), values(first.months()));
    let days = patterns
        .iter()
        .map(days)
        .collect::<Option<Vec<_>>>()
        .map(|days| format!("on {}", days.join(" and on ")));
    let months = (months.len() < 12)
        .then(|| format!("in {}", list(&months, |month| MONTHS[month as usize - 1].into())));
    let words = [time]
        .into_iter()
        .chain(days.or(is_daily.then(|| "every day".into())))
        .chain(months)
        .collect::<Vec<_>>()
        .join(", ");
    words[..1].to_uppercase() + &words[1..]
}

#[cfg(test)]
mod tests {
    use crate::schedule::Schedule;

    #[test]
    fn a_rule_is_told_as_it_fires() {
        for (rule, words) in [
            ("30 2 * * *", "At 02:30, every day"),
            ("0 9,17 * * mon-fri", "At 09:00 and 17:00, on Monday to Friday"),
            ("@yearly", "At 00:00, on day 1 of the month, in January"),
            ("@hourly", "Every hour"),
            ("@reboot", "Once after each boot"),
            ("* * * * * *", "Every second"),
            ("*/5 * * * *", "Every 5 minutes"),
            ("*/15 9-17 * * 6,0", "Every 15 minutes of hour 9 to 17, on Saturday and Sunday"),
            ("*/25 * * * *", "At minute 0, 25 and 50 past every hour"),
            ("5 */2 * * *", "At minute 5 past every 2 hours"),
            ("10 * * * * *", "At second 10 past every minute"),
            ("* 0 * * * *", "Every second of minute 0 past every hour"),
            ("0 0 13 * 5", "At 00:00, on day 13 of the month and on Friday"),
            ("0 0 */15 * 5", "At 00:00, on day 1, 16 and 31 of the month, if that falls on Friday"),
            ("0 0 1-31 * 5", "At 00:00, every day"),
        ] {
            assert_eq!(Schedule::new(rule, None).unwrap().words(), words, "{rule}");
        }
    }
}
