//! Durations in Go's notation: `1h30m`, `1.5h`, `500ms`.

use std::time::Duration;

/// Reads what Go's `time.ParseDuration` reads. A negative duration is zero, as it is to Go's `Sleep`.
pub fn parse(text: &str) -> Option<Duration> {
    let parsed: kube_core::Duration = text.parse().ok()?;
    // kube also takes an empty text, several signs, a last number with no unit, and more than Go's 292 years.
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_go = unsigned == "0" || (!unsigned.starts_with(['+', '-']) && unsigned.ends_with(char::is_alphabetic));
    let length = Some(Duration::from(parsed)).filter(|length| is_go && length.as_nanos() <= 1 << 63)?;
    Some(if parsed.is_negative() { Duration::ZERO } else { length })
}

/// Writes a duration in seconds, in a form that [`parse`] reads.
pub fn format(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f64())
}
