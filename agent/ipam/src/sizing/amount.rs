//! Decimal amounts, kept exactly so that 6 CPUs hold twelve pods of 0.5 and not eleven.

/// An amount above zero, in thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Milli(u128);

const MAX_DIGITS: usize = 15;
const MAX_HEADROOM: u128 = 100;

impl Milli {
    /// `unit` is in thousandths. A remainder is rounded up, as Kubernetes does.
    fn parse(number: &str, unit: u128) -> Option<Self> {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = Some(format!("{whole}{fraction}")).filter(|it| it.len() <= MAX_DIGITS && !it.starts_with('+'))?;
        let scaled = digits.parse::<u128>().ok()? * unit;
        (scaled > 0).then(|| Self(scaled.div_ceil(10_u128.pow(fraction.len() as u32))))
    }

    /// Rounded up.
    pub fn times(self, count: u64) -> u64 {
        (self.0 * u128::from(count)).div_ceil(1000).try_into().unwrap_or(u64::MAX)
    }

    /// How many of `part` fit.
    pub fn holds(self, part: Self) -> u64 {
        (self.0 / part.0).try_into().unwrap_or(u64::MAX)
    }
}

pub fn cpu(text: &str) -> Result<Milli, &'static str> {
    let amount = text.strip_suffix('m').map_or_else(|| Milli::parse(text, 1000), |number| Milli::parse(number, 1));
    amount.ok_or("write CPUs above zero, such as 6, 0.5 or 500m")
}

/// It needs a unit, since a bare 12 would be twelve bytes.
pub fn memory(text: &str) -> Result<Milli, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('B').unwrap_or(unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000_u128), |prefix| (prefix, 1024));
    let power = [("k", 1), ("K", 1), ("M", 2), ("G", 3), ("T", 4)].into_iter().find(|(known, _)| *known == prefix);
    let amount = power.and_then(|(_, power)| Milli::parse(number.trim_end(), base.pow(power) * 1000));
    amount.ok_or("write an amount above zero with its unit, such as 512Mi, 1.5Gi or 12GB")
}

pub fn headroom(text: &str) -> Result<Milli, &'static str> {
    let factor = Milli::parse(text, 1000).filter(|it| (1000..=MAX_HEADROOM * 1000).contains(&it.0));
    factor.ok_or("write a factor from 1 to 100, such as 1.25 for a quarter more")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn amounts_are_exact_in_any_unit() {
        assert_eq!(cpu("500m"), cpu(".5"));
        assert_eq!(cpu("0.3").unwrap().holds(cpu("0.1").unwrap()), 3);
        assert_eq!(memory("1.5Gi"), memory("1536MiB"));
        assert_eq!(memory("12 GB"), memory("12000M"));
        assert_eq!(headroom("1.1").unwrap().times(10), 11);
    }

    #[test]
    fn zero_signs_missing_units_and_endless_numbers_are_refused() {
        for bad in ["", ".", "0", "0.0m", "-1", "+1", "1e3", "1.2.3", "NaN", "1G", &"9".repeat(40)] {
            assert!(cpu(bad).is_err(), "{bad}");
        }
        for bad in ["12", "12B", "G", "0Gi", "1m", "1gb", "1Gii"] {
            assert!(memory(bad).is_err(), "{bad}");
        }
        assert!(headroom("0.99").is_err() && headroom("100.1").is_err());
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn whatever_is_read_can_divide(bytes in proptest::collection::vec(proptest::sample::select(b"0019..mTiB -"), 0..20)) {
            let text = String::from_utf8(bytes).unwrap();
            for amount in [cpu(&text), memory(&text), headroom(&text)].into_iter().flatten() {
                prop_assert_eq!(amount.holds(amount), 1);
            }
        }
    }
}
