//! The settings that reach an RDMA device, or bound a failover.

use crate::case::name;
use crate::units;
use clap::{Args, ValueEnum, value_parser};
use serde::{Serialize, Serializer};
use std::time::Duration;
use verbring::Config;

#[derive(Clone, Copy, Debug, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
enum RelaxedOrdering {
    /// For messages and reads, but not for peers' writes
    Auto,
    /// Nowhere
    Off,
    /// For peers' writes too
    On,
}

#[derive(Args, Clone, Copy, Debug, Serialize)]
#[command(next_help_heading = "RDMA")]
pub(crate) struct Tuning {
    /// Where the NIC may use PCIe relaxed ordering
    #[arg(long, value_name = "WHERE", default_value = "auto")]
    relaxed_ordering: RelaxedOrdering,
    /// The NIC waits 4.096 µs times 2 to this power for an acknowledgement before it sends again
    #[arg(long, value_name = "N", default_value_t = Config::default().ack_timeout)]
    #[arg(value_parser = value_parser!(u8).range(1..=31))]
    ack_timeout: u8,
    /// How often it sends again; the client's number holds for both ends
    #[arg(long, value_name = "N", default_value_t = Config::default().retry_count)]
    #[arg(value_parser = value_parser!(u8).range(0..=7))]
    retry_count: u8,
    /// How long one path of several may be silent before it is given up
    #[arg(long, value_name = "T", default_value = "1s", value_parser = units::parse_span)]
    #[serde(rename = "path_timeout_ns", serialize_with = "as_nanos")]
    path_timeout: Duration,
}

fn as_nanos<S: Serializer>(time: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_u64(time.as_nanos() as u64)
}

impl Tuning {
    pub(crate) fn apply_to(self, config: &mut Config) {
        config.relaxed_ordering = match self.relaxed_ordering {
            RelaxedOrdering::Auto => verbring::RelaxedOrdering::Auto,
            RelaxedOrdering::Off => verbring::RelaxedOrdering::Off,
            RelaxedOrdering::On => verbring::RelaxedOrdering::On,
        };
        (config.ack_timeout, config.retry_count) = (self.ack_timeout, self.retry_count);
        // The library caps it at a quarter of `grace`.
        (config.path_timeout, config.grace) =
            (self.path_timeout, config.grace.max(4 * self.path_timeout));
    }

    /// For the bench's own server.
    pub(crate) fn arguments(self) -> [String; 4] {
        [
            format!("--relaxed-ordering={}", name(self.relaxed_ordering)),
            format!("--ack-timeout={}", self.ack_timeout),
            format!("--retry-count={}", self.retry_count),
            format!("--path-timeout={}", self.path_timeout.as_secs_f64()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{Command, FromArgMatches};

    fn parse(arguments: &[String]) -> Tuning {
        let command = Tuning::augment_args(Command::new("").no_binary_name(true));
        Tuning::from_arg_matches(&command.get_matches_from(arguments)).unwrap()
    }

    fn config_of(tuning: Tuning) -> Config {
        let mut config = Config::default();
        tuning.apply_to(&mut config);
        config
    }

    #[test]
    fn the_defaults_are_the_librarys_and_the_own_server_gets_what_was_given() {
        assert_eq!(config_of(parse(&[])), Config::default());
        let given = ["--relaxed-ordering=off", "--ack-timeout=14", "--retry-count=3"];
        let config = config_of(parse(&parse(&given.map(String::from)).arguments()));
        assert_eq!(
            (config.relaxed_ordering, config.ack_timeout, config.retry_count),
            (verbring::RelaxedOrdering::Off, 14, 3)
        );
    }
}
