//! Sizes, times and counts, as people type and read them.

use std::ops::RangeInclusive;
use std::time::Duration;

const KIB: f64 = 1024.0;
/// The longest time that any option takes, in seconds: a year.
const MAX_SECONDS: f64 = 365.0 * 86_400.0;
/// The most CPUs that an affinity mask holds.
const MAX_CPUS: usize = 1024;

/// Splits `4 MiB` into 4 and `mib`.
fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let value: f64 = number.trim_end().parse().ok()?;
    (value.is_finite() && value >= 0.0).then(|| (value, text[number.len()..].to_owned()))
}

fn scaled(text: &str, base: f64, endings: &[&str]) -> Option<f64> {
    let (value, unit) = number_and_unit(text)?;
    let prefix = endings.iter().find_map(|ending| unit.strip_suffix(ending)).unwrap_or(&unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
    Some(value * base.powi(power as i32))
}

/// Reads `4096`, `4k` or `4 MiB`; the prefixes are binary.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = scaled(text, KIB, &["ib", "b", "i"]).filter(|bytes| bytes.fract() == 0.0);
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("write a whole number of bytes, such as 4096, 4k or 4MiB")
}

/// Reads `5000` or `5k`; the prefixes are decimal.
pub fn parse_count(text: &str) -> Result<u64, &'static str> {
    let is_whole = |count: &f64| (count - count.round()).abs() < 1e-6;
    let count = scaled(text, 1000.0, &[]).filter(|count| *count >= 1.0 && is_whole(count));
    count.map(|count| count.round() as u64).ok_or("write a whole number from 1, such as 5000 or 5k")
}

/// A parser for counts, as [`parse_count`] reads them, in a range.
pub fn count_in<T: TryFrom<u64>>(
    range: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| within(parse_count(text).ok(), &range)
}

/// The same for sizes.
pub fn size_in<T: TryFrom<u64>>(
    range: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| within(parse_size(text).ok().map(|size| size as u64), &range)
}

fn within<T: TryFrom<u64>>(number: Option<u64>, range: &RangeInclusive<u64>) -> Result<T, String> {
    let number = number.filter(|number| range.contains(number));
    number
        .and_then(|it| it.try_into().ok())
        .ok_or_else(|| format!("write a whole number in {range:?}"))
}

/// Reads operations a second, such as `0.5` or `100k`.
pub fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = scaled(text, 1000.0, &[]).filter(|rate| (0.001..=1e9).contains(rate));
    rate.ok_or("write operations a second, from 0.001 to 1G, such as 100k")
}

/// Reads `500ms`, `2s` or `2`.
pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let seconds = number_and_unit(text).and_then(|(value, unit)| match unit.as_str() {
        "ns" => Some(value / 1e9),
        "us" | "µs" | "μs" => Some(value / 1e6),
        "ms" => Some(value / 1e3),
        "" | "s" | "sec" => Some(value),
        "m" | "min" => Some(value * 60.0),
        "h" => Some(value * 3600.0),
        _ => None,
    });
    let seconds = seconds.filter(|seconds| *seconds <= MAX_SECONDS);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("write a time of up to a year, such as 500ms, 2s or 2")
}

/// As [`parse_time`], but not zero.
pub fn parse_span(text: &str) -> Result<Duration, &'static str> {
    Some(parse_time(text)?)
        .filter(|time| !time.is_zero())
        .ok_or("write a time above zero, such as 2s")
}

/// Reads `0,2,4-7`, keeping the order. A comma may end it.
pub fn parse_cpus(text: &str) -> Result<Box<[usize]>, &'static str> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last - first < MAX_CPUS).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = text.trim_end().split_terminator(',').map(range).collect();
    let ranges = ranges.filter(|ranges| !ranges.is_empty());
    Ok(ranges.ok_or("write a list of CPUs, such as 0,1 or 4-7")?.into_iter().flatten().collect())
}

/// About three digits, in the largest unit that fits.
fn show(mut value: f64, base: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= base && unit + 1 < units.len() {
        (value, unit) = (value / base, unit + 1);
    }
    let is_short = value >= 100.0 || value.fract() == 0.0;
    let decimals = if is_short { 0 } else { 1 + usize::from(value < 10.0) };
    format!("{value:.decimals$} {}", units[unit]).trim_end().to_owned()
}

/// Such as `4 KiB`.
pub fn bytes(bytes: f64) -> String {
    show(bytes, KIB, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// Such as `1.25 µs`.
pub fn nanos(nanos: f64) -> String {
    show(nanos, 1000.0, &["ns", "µs", "ms", "s"])
}

/// Such as `12.5 M`.
pub fn count(count: f64) -> String {
    show(count, 1000.0, &["", "k", "M", "G"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_as_people_type_them() {
        for text in ["4096", "4k", "4K", "4KiB", "4 kb", "4_096", "4096B"] {
            assert_eq!(parse_size(text), Ok(4096), "{text}");
        }
        assert_eq!([parse_size("1.5 MiB"), parse_size("1T")], [Ok(3 << 19), Ok(1 << 40)]);
        assert_eq!(parse_time("500ms"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_time("2"), parse_time("2s"));
        assert_eq!(
            [parse_time("5S"), parse_time("500MS")],
            [parse_time("5s"), parse_time("500ms")]
        );
        assert_eq!(parse_cpus("0, 2-3, ").as_deref(), Ok(&[0, 2, 3][..]));
        assert_eq!(parse_count("1.1k"), Ok(1100));
        assert_eq!(parse_cpus("3,0-2").as_deref(), Ok(&[3, 0, 1, 2][..]));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["", "k", "-1", "4x", "nan", "inf", "1e999", "4 4", "2-1", "1 5G", ",", "1,,", "1,5G"]
        {
            assert!(parse_size(text).is_err() && parse_time(text).is_err(), "{text}");
            assert!(parse_rate(text).is_err() && parse_cpus(text).is_err(), "{text}");
        }
        assert!(parse_size("0.5").is_err() && parse_count("0").is_err());
        assert!(parse_span("0s").is_err() && parse_time("1e30").is_err());
    }

    #[test]
    fn values_show_in_the_unit_that_fits() {
        assert_eq!([bytes(64.0), bytes(4096.0), nanos(1250.0)], ["64 B", "4 KiB", "1.25 µs"]);
        assert_eq!([count(999.0), count(12_500_000.0)], ["999", "12.5 M"]);
    }
}
