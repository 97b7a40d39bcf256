use std::collections::BTreeMap;

use async_trait::async_trait;
use aws_sdk_cloudwatch::Client;
use aws_sdk_cloudwatch::types::{AlarmType, StateValue};
use spotfall_engine::Outcome;
use spotfall_engine::ports::Alarms;

use crate::SdkConfig;
use crate::faults::During;

pub struct AlarmsClient(Client);

impl AlarmsClient {
    pub fn new(config: &SdkConfig) -> Self {
        AlarmsClient(Client::new(config))
    }
}

#[async_trait(?Send)]
impl Alarms for AlarmsClient {
    async fn firing(&self, names: &[String]) -> Outcome<BTreeMap<String, bool>> {
        // Composite alarms are left out unless they are asked for.
        let types = vec![AlarmType::MetricAlarm, AlarmType::CompositeAlarm];
        let request = self.0.describe_alarms().set_alarm_names(Some(names.to_vec())).set_alarm_types(Some(types));
        let pages = request.into_paginator().send().try_collect().await.during("DescribeAlarms", "")?;
        let metric =
            pages.iter().flat_map(|page| page.metric_alarms()).map(|alarm| (alarm.alarm_name(), alarm.state_value()));
        let composite = pages
            .iter()
            .flat_map(|page| page.composite_alarms())
            .map(|alarm| (alarm.alarm_name(), alarm.state_value()));
        Ok(metric
            .chain(composite)
            .filter_map(|(name, state)| Some((name?.to_owned(), state == Some(&StateValue::Alarm))))
            .collect())
    }
}
