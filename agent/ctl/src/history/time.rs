//! Times and durations as people type them, or paste them from a log.

use std::time::Duration;

use berth_proto::{clip, history::Window};
use jiff::{
    SignedDuration, Span, SpanRelativeTo, Timestamp, ToSpan, Zoned,
    civil::{Date, DateTime, Time},
    fmt::{rfc2822, strtime},
    tz::{Offset, TimeZone},
};

const FORMS: &str = "write it as in `2027-03-01T14:03:07Z`, `2027-03-01 14:03 +01:00`, `2027-03-01 14:03 Europe/Berlin`, \
    `14:03` or `2h ago`";
const SECOND: SignedDuration = SignedDuration::from_secs(1);
const MINUTE: SignedDuration = SignedDuration::from_mins(1);

/// Such as `90s`, `1h30m` or `30 days`.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = text.trim().parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    span.ok().and_then(|it| it.try_into().ok()).ok_or("write a duration, such as 5s, 10m, 12h or 30d")
}

/// All that `text` may mean: `14:03` is a whole minute, and a date a whole day. `now` also gives the local zone.
pub fn window(text: &str, now: &Zoned) -> Result<Window, String> {
    let words = clip(text, 200).trim().trim_matches(['[', '"']).split_whitespace().collect::<Vec<_>>().join(" ");
    let words = if words.contains('[') { &words } else { words.trim_end_matches(']') };
    // A year of two digits would be read as it stands.
    let read = read(words, now).and_then(|it| if it.from < Timestamp::UNIX_EPOCH { Err(FORMS.into()) } else { Ok(it) });
    read.map_err(|why| format!("cannot use {:?} as a time: {why}", clip(text, 80)))
}

fn lasting(from: Timestamp, length: SignedDuration) -> Window {
    let last = (length - SignedDuration::from_nanos(1)).max(SignedDuration::ZERO);
    Window { from, until: from.saturating_add(last).unwrap_or(from) }
}

fn read(text: &str, now: &Zoned) -> Result<Window, String> {
    let lower = text.to_lowercase();
    if let Some(ago) = lower.strip_suffix("ago").or((lower == "now").then_some("0s")) {
        let then = now.timestamp().checked_sub(duration(ago)?).map_err(|_| "that is too long ago")?;
        return Ok(lasting(then, SignedDuration::ZERO));
    }
    // Seconds since 1970 have had nine digits since 1973, which tells them from a date such as 20270301.
    if let Ok(since) = format!("PT{}S", text.trim_start_matches('@')).parse::<SignedDuration>()
        && since.as_secs() >= 100_000_000
        && let Ok(time) = Timestamp::from_duration(since)
    {
        return Ok(lasting(time, precision_of_fraction(text).unwrap_or(SECOND)));
    }
    let length = precision_of_fraction(text).unwrap_or(if has_seconds(text) { SECOND } else { MINUTE });
    // A mail's date may end in a comment, such as "(CET)".
    let (text, zone) = split_zone(text.split(" (").next().unwrap_or(text))?;
    let now = now.with_time_zone(zone.unwrap_or_else(|| now.time_zone().clone()));
    if !text.contains(':') {
        let day =
            text.parse::<Date>().ok().filter(|_| text.len() <= 10).ok_or(FORMS)?.to_zoned(now.time_zone().clone());
        let (first, after) = day.and_then(|it| Ok((it.timestamp(), it.tomorrow()?.timestamp()))).map_err(|_| FORMS)?;
        return Ok(lasting(first, after.duration_since(first)));
    }
    let local = civil(text, now.datetime()).ok_or(FORMS)?;
    let time = now.time_zone().to_ambiguous_timestamp(local).unambiguous();
    Ok(lasting(time.map_err(|_| "the clocks were changed at that time, so add its offset, such as +01:00")?, length))
}

/// A time that lacks its day or its year is the latest such time that has passed.
fn civil(text: &str, now: DateTime) -> Option<DateTime> {
    let latest = |time: DateTime, step: Span| if time > now { time.checked_sub(step).ok() } else { Some(time) };
    let of_syslog = |year: i16| DateTime::strptime("%Y %b %d %H:%M:%S%.f", format!("{year} {text}")).ok();
    // These parsers would skip an offset that is still in the text.
    let text = Some(text).filter(|it| !it[it.find(':').unwrap_or(0)..].contains(['+', '-', '[']))?;
    let of_logs = |form| DateTime::strptime(form, text).ok();
    text.parse()
        .ok()
        .or_else(|| ["%Y/%m/%d %H:%M:%S%.f", "%d/%b/%Y:%H:%M:%S"].into_iter().find_map(of_logs))
        .or_else(|| Some(rfc2822::parse(&format!("{text} +0000")).ok()?.datetime()))
        .or_else(|| of_syslog(now.year()).filter(|time| *time <= now).or_else(|| of_syslog(now.year() - 1)))
        .or_else(|| {
            let time = text.parse::<Time>().or_else(|_| format!("0{text}").parse()).ok()?;
            latest(now.date().to_datetime(time), 1.day())
        })
}

/// Takes a zone off the end. An abbreviation such as CST is refused, since it stands for several.
fn split_zone(text: &str) -> Result<(&str, Option<TimeZone>), String> {
    let word = text.rfind([' ', '[']);
    // An offset may follow the time with no space.
    let ends_time = |at: &usize| text[word.unwrap_or(0).min(*at)..*at].contains(':');
    let at = text.rfind(['+', '-', 'Z', 'z']).filter(ends_time).or(word);
    let Some((rest, last)) = at.map(|at| text.split_at(at)) else { return Ok((text, None)) };
    let last = last.trim_matches([' ', '[', ']']);
    // Go prints the offset and then its abbreviation, and RFC 9557 the offset and then the zone's name.
    let is_name = last.starts_with(char::is_alphabetic) && !["AM", "PM"].contains(&last.to_uppercase().as_str());
    if (is_name && !last.contains('/') || text.ends_with(']'))
        && let Some(at) = rest.rfind(['+', '-']).filter(|at| rest[..*at].contains(':'))
        && let Some(zone) = offset(&rest[at..])
    {
        return Ok((rest[..at].trim_end(), Some(zone)));
    }
    let zone = match last.to_uppercase().as_str() {
        "Z" | "UT" | "UTC" | "GMT" => TimeZone::UTC,
        _ if let Some(zone) = offset(last) => zone,
        _ if !last.starts_with(char::is_alphabetic) => return Ok((text, None)),
        _ if last.contains('/') => TimeZone::get(last)
            .map_err(|_| format!("this machine does not know the zone {last}; give its offset, such as +01:00"))?,
        _ if rest.contains(':') => {
            return Err(format!(
                "{last} is no clear zone; give its offset, such as +01:00, or a name such as Europe/Berlin"
            ));
        }
        _ => return Err(FORMS.into()),
    };
    Ok((rest, Some(zone)))
}

fn offset(word: &str) -> Option<TimeZone> {
    let word = word.strip_prefix("UTC").or(word.strip_prefix("GMT")).unwrap_or(word);
    let hours = || Offset::from_hours(word.starts_with(['+', '-']).then(|| word.parse().ok())??).ok();
    let parsed = ["%:z", "%z"].into_iter().find_map(|form| strtime::parse(form, word).ok()?.offset());
    // Any other is more likely the end of a range, as in 14:03-14:10.
    let is_real = |it: &Offset| it.seconds() % 900 == 0 && (-12 * 3600..=14 * 3600).contains(&it.seconds());
    parsed.or_else(hours).filter(is_real).map(TimeZone::fixed)
}

fn has_seconds(text: &str) -> bool {
    text.as_bytes().windows(4).any(|it| matches!(it, [b':', b'0'..=b'9', b'0'..=b'9', b':']))
}

/// A log cuts a time off after its last digit.
fn precision_of_fraction(text: &str) -> Option<SignedDuration> {
    let digits = text.rsplit_once(['.', ','])?.1.bytes().take_while(u8::is_ascii_digit).count() as u32;
    (digits > 0).then(|| SignedDuration::from_nanos(10_i64.pow(9_u32.saturating_sub(digits))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// In a zone whose clocks go back on 31 October 2027.
    fn now() -> Zoned {
        "2027-03-01T15:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned(TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap())
    }

    #[test]
    fn a_time_is_read_as_people_and_logs_write_it() {
        for (text, from, seconds) in [
            ("2027-03-01T13:03:07Z", "2027-03-01T13:03:07Z", 1.0),
            ("2027-03-01T14:03:07.25+01:00", "2027-03-01T13:03:07.25Z", 0.01),
            ("2027-03-01 14:03:07,250", "2027-03-01T13:03:07.25Z", 0.001),
            ("2027-03-01 08:03 -05:00", "2027-03-01T13:03:00Z", 60.0),
            ("2027-03-01 08:03:07 -0500 EST", "2027-03-01T13:03:07Z", 1.0),
            ("2027-03-01 13:03:07 utc", "2027-03-01T13:03:07Z", 1.0),
            ("2027-03-01 15:03 UTC+2", "2027-03-01T13:03:00Z", 60.0),
            ("2027-03-01 22:03 Asia/Tokyo", "2027-03-01T13:03:00Z", 60.0),
            ("2027-03-01T22:03[Asia/Tokyo]", "2027-03-01T13:03:00Z", 60.0),
            (" 2027-03-01  14:03\r\n", "2027-03-01T13:03:00Z", 60.0),
            ("2027/03/01 14:03:07", "2027-03-01T13:03:07Z", 1.0),
            ("Mon, 1 Mar 2027 08:03:07 -0500", "2027-03-01T13:03:07Z", 1.0),
            ("Mon, 01 Mar 2027 13:03:07 GMT", "2027-03-01T13:03:07Z", 1.0),
            ("1 Mar 2027 14:03 +0100 (CET)", "2027-03-01T13:03:00Z", 60.0),
            ("2027-03-01T14:03:07+01:00[Europe/Berlin]", "2027-03-01T13:03:07Z", 1.0),
            ("2027-03-01T13:03:07.123456789Z", "2027-03-01T13:03:07.123456789Z", 0.0),
            ("2027-03-01 14:03:07+01", "2027-03-01T13:03:07Z", 1.0),
            ("[01/Mar/2027:13:03:07 +0000]", "2027-03-01T13:03:07Z", 1.0),
            ("Mar  1 14:03:07", "2027-03-01T13:03:07Z", 1.0),
            ("Dec 31 23:00:00", "2026-12-31T22:00:00Z", 1.0),
            ("14:03", "2027-03-01T13:03:00Z", 60.0),
            ("9:03", "2027-03-01T08:03:00Z", 60.0),
            ("23:30:01", "2027-02-28T22:30:01Z", 1.0),
            ("13:03Z", "2027-03-01T13:03:00Z", 60.0),
            ("08:03-05:00", "2027-03-01T13:03:00Z", 60.0),
            ("2027-03-01", "2027-02-28T23:00:00Z", 86400.0),
            ("2027-03-28", "2027-03-27T23:00:00Z", 82800.0),
            ("@1803906187", "2027-03-01T13:03:07Z", 1.0),
            ("1803906187.5", "2027-03-01T13:03:07.5Z", 0.1),
            ("2h ago", "2027-03-01T13:00:00Z", 0.0),
            ("1 day 30 minutes Ago", "2027-02-28T14:30:00Z", 0.0),
            ("now", "2027-03-01T15:00:00Z", 0.0),
        ] {
            let read = window(text, &now()).unwrap_or_else(|why| panic!("{why}"));
            assert_eq!(read.from.to_string(), from, "{text}");
            assert!((read.until.duration_since(read.from).as_secs_f64() - seconds).abs() < 1e-6, "{text}: {read:?}");
        }
    }

    #[test]
    fn a_time_that_could_mean_several_things_is_refused() {
        for (text, why) in [
            ("2027-10-31 02:30", "add its offset"),
            ("2027-03-28 02:30", "add its offset"),
            ("2027-03-01 14:03 CST", "CST is no clear zone"),
            ("2027-03-01 14:03 Mars/Olympus", "does not know the zone"),
            ("03/01/2027 14:03:07", "write it as in"),
            ("Mon, 1 Mar 2027 14:03:07 CET", "CET is no clear zone"),
            ("2027-03-01 14:03-14:10", "write it as in"),
            ("01/03/27 14:03:07", "write it as in"),
            ("2027-03-01 02:03:07 +01:00 PM", "PM is no clear zone"),
            ("2027-03-01 14:03:07 +05 30", "write it as in"),
            ("2027-03-01T14:03:07+01:00 Asia/Tokyo", "write it as in"),
            ("2h", "write it as in"),
            ("1403", "write it as in"),
            ("1 month ago", "write a duration"),
            ("", "write it as in"),
        ] {
            let error = window(text, &now()).unwrap_err();
            assert!(error.contains(why), "{error}");
        }
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn no_text_causes_a_panic(text in "(9999-12-31|-9999|[0-9]{1,12}|[-+:.,@/TZ \\[\\]é]|ago|UTC|d){0,9}") {
            prop_assert!(window(&text, &now()).ok().is_none_or(|it| it.from <= it.until));
        }
    }
}
