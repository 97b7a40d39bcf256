//! Points in time, to the second, and spans and schedules as people write them.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use chrono::{DateTime, SecondsFormat};
use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use serde::{Deserialize, Serialize};

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn minutes(count: u64) -> Duration {
    Duration::from_secs(count * 60)
}

/// As AWS prices a month.
pub const HOURS_A_MONTH: u64 = 730;
/// How often AWS is read again while a change is under way.
pub const POLL: Duration = seconds(10);
/// How long a read of AWS may go on showing what was there before a change.
pub const STALE_READS: Duration = seconds(15);
/// A call that timed out is taken to have landed by then, or never to land.
pub const LANDING_TIME: Duration = seconds(30);
/// Terminating has no idempotency token, so a second call waits until the first can no longer land, nor a stale read
/// hide that it has.
pub const TERMINATE_RETRY: Duration = LANDING_TIME.saturating_add(STALE_READS);

/// Seconds since the Unix epoch. Stored and shown as RFC 3339.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Zero when `earlier` is in fact later, as it can be between two machines' clocks.
    pub fn since(self, earlier: Timestamp) -> Duration {
        seconds(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

impl Add<Duration> for Timestamp {
    type Output = Timestamp;

    fn add(self, span: Duration) -> Timestamp {
        Timestamp(self.0.saturating_add_unsigned(span.as_secs()))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Timestamp;

    fn sub(self, span: Duration) -> Timestamp {
        Timestamp(self.0.saturating_sub_unsigned(span.as_secs()))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_timestamp(self.0, 0) {
            Some(time) => f.write_str(&time.to_rfc3339_opts(SecondsFormat::Secs, true)),
            None => write!(f, "{} s after 1970", self.0),
        }
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> String {
        time.to_string()
    }
}

impl TryFrom<String> for Timestamp {
    type Error = chrono::ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        DateTime::parse_from_rfc3339(&text).map(|time| Timestamp(time.timestamp()))
    }
}

/// A cron schedule of five fields, or one such as `@daily`, in UTC.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Schedule {
    text: String,
    cron: Box<Cron>,
}

impl Schedule {
    /// The last time that it names, up to and including `time`.
    pub fn latest(&self, time: Timestamp) -> Option<Timestamp> {
        let found = self.cron.find_previous_occurrence(&DateTime::from_timestamp(time.0, 0)?, true).ok()?;
        Some(Timestamp(found.timestamp()))
    }
}

impl From<Schedule> for String {
    fn from(schedule: Schedule) -> String {
        schedule.text
    }
}

impl TryFrom<String> for Schedule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Kubernetes and Karpenter take `5/15` for `5-59/15`.
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let cron = parser.build().parse(&text).map_err(|_| {
            format!("{text:?} is not a cron schedule of five fields in UTC, such as \"0 9 * * mon-fri\", or @daily")
        })?;
        match cron.find_next_occurrence(&DateTime::UNIX_EPOCH, true) {
            Ok(_) => Ok(Schedule { text, cron: Box::new(cron) }),
            Err(_) => Err(format!("{text:?} names a day that never comes")),
        }
    }
}

/// Reads `90s`, `1h 30m` or a bare number of seconds.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    let span = match text.trim().parse() {
        Ok(count) => seconds(count),
        Err(_) => {
            humantime::parse_duration(text).map_err(|_| format!("{text:?} is not a duration such as 90s, 10m or 2h"))?
        }
    };
    if span.subsec_nanos() > 0 {
        return Err(format!("{text:?} is not a whole number of seconds"));
    }
    // `5M` is five months to the parser, and nearly always a slip for five minutes.
    if span > minutes(90 * 24 * 60) || text.trim_end().ends_with('M') {
        return Err(format!("{text:?} is too long: the limit is 90 days, and minutes are a lower-case m"));
    }
    Ok(span)
}

/// For `#[serde(with = "span")]`.
pub mod span {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(span: &super::Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(*span))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<super::Duration, D::Error> {
        super::parse_span(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// For `#[serde(with = "optional_span")]`.
pub mod optional_span {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    struct Span(#[serde(with = "super::span")] super::Duration);

    pub fn serialize<S: Serializer>(span: &Option<super::Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        span.map(Span).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<super::Duration>, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(|Span(span)| span))
    }
}
