//! The concurrency, strategy and payload that a SageMaker transform job is offered.

/// What a transform job has set for itself.
#[derive(Debug, Default)]
pub struct JobSettings {
    pub payload_mb: Option<u64>,
    pub concurrency: Option<u64>,
    pub is_single_record: Option<bool>,
    /// The SDK's local mode, which spells the strategies in another way.
    pub is_local: bool,
}

/// How fast a model answers records.
#[derive(Clone, Copy)]
pub struct Speed {
    pub seconds_per_mb: f64,
    /// In seconds, for one record alone.
    pub latency: f64,
}

impl JobSettings {
    /// The concurrency, the strategy and the payload in MB. Their product may not pass 100.
    pub fn offer(
        &self,
        usual_payload_mb: u64,
        usual_concurrency: u64,
        speed: Option<Speed>,
    ) -> (u64, &'static str, u64) {
        const MOST_MB: u64 = 100;
        /// A fifth of the time that SageMaker gives a request, unless the job says otherwise.
        const SECONDS: f64 = 120.0;
        /// Enough to fill a batch.
        const SINGLE_RECORDS: u64 = 16;
        // Requests share the model, so the last waits for all that are in flight.
        let timely_mb = speed.map_or(u64::MAX, |speed| (SECONDS / speed.seconds_per_mb) as u64);
        let least_mb = self.payload_mb.unwrap_or(1).saturating_mul(self.concurrency.unwrap_or(1));
        let is_single_record = self.is_single_record.unwrap_or(timely_mb < least_mb);
        let (most_mb, usual_concurrency) = match speed {
            Some(speed) if is_single_record && timely_mb < least_mb => {
                (MOST_MB, ((SECONDS / speed.latency) as u64).clamp(1, SINGLE_RECORDS))
            }
            _ if is_single_record => (MOST_MB, usual_concurrency),
            _ => (MOST_MB.min(timely_mb), usual_concurrency),
        };
        let room = |other: u64| (most_mb / other.max(1)).max(1);
        let payload = self
            .payload_mb
            .unwrap_or(usual_payload_mb.clamp(1, room(self.concurrency.unwrap_or(1))));
        let strategy = match (is_single_record, self.is_local) {
            (false, false) => "MULTI_RECORD",
            (true, false) => "SINGLE_RECORD",
            (false, true) => "MultiRecord",
            (true, true) => "SingleRecord",
        };
        (self.concurrency.unwrap_or(usual_concurrency.min(room(payload))), strategy, payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_flight_ends_within_two_minutes() {
        let offer = |job: &JobSettings, seconds_per_mb, latency| {
            job.offer(6, 4, Some(Speed { seconds_per_mb, latency }))
        };
        let unset = JobSettings::default();
        assert_eq!(offer(&unset, 1.0, 0.001), (4, "MULTI_RECORD", 6));
        assert_eq!(offer(&unset, 10.0, 0.001), (2, "MULTI_RECORD", 6));
        assert_eq!(offer(&unset, 50.0, 0.01), (1, "MULTI_RECORD", 2));
        assert_eq!(offer(&unset, 500.0, 0.1), (16, "SINGLE_RECORD", 6));
        assert_eq!(offer(&unset, 500.0, 40.0), (3, "SINGLE_RECORD", 6));
        let many = JobSettings { is_single_record: Some(false), ..unset };
        assert_eq!(offer(&many, 500.0, 0.1), (1, "MULTI_RECORD", 1));
    }
}
