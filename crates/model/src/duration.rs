//! Lengths of time, as people type them.

const DAY_S: u32 = 24 * 3600;

/// `90s`, `10m`, `1h30m`, or a bare number of seconds.
pub fn parse(text: &str) -> Result<u32, String> {
    let with_units = || humantime::parse_duration(text).ok().filter(|time| time.subsec_nanos() == 0);
    let seconds = text.parse().ok().or_else(|| with_units()?.as_secs().try_into().ok());
    seconds
        .ok_or_else(|| format!("`{text}` is not a length of time in whole seconds, such as 30s, 10m or 2h"))
}

pub fn text(seconds: u32) -> String {
    if seconds > 0 && seconds.is_multiple_of(DAY_S) {
        return format!("{}d", seconds / DAY_S);
    }
    humantime::format_duration(std::time::Duration::from_secs(seconds.into())).to_string()
}
