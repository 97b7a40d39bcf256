use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use spotfall_engine::ports::{Queue, Queues};
use spotfall_engine::{Fault, FaultKind, Outcome};

use crate::SdkConfig;
use crate::faults::During;

const MAX_DELAY_SECONDS: u64 = 900;

pub struct SqsQueues {
    client: aws_sdk_sqs::Client,
    urls: BTreeMap<Queue, String>,
}

impl SqsQueues {
    pub fn new(config: &SdkConfig, urls: BTreeMap<Queue, String>) -> Self {
        SqsQueues { client: aws_sdk_sqs::Client::new(config), urls }
    }
}

#[async_trait(?Send)]
impl Queues for SqsQueues {
    async fn send(&self, queue: Queue, body: String, delay: Duration) -> Outcome<()> {
        let url = self
            .urls
            .get(&queue)
            .ok_or_else(|| Fault::new(FaultKind::Invalid, "SendMessage", format!("no URL is set for {queue:?}")))?;
        let delay = delay.as_secs().min(MAX_DELAY_SECONDS) as i32;
        self.client
            .send_message()
            .queue_url(url)
            .message_body(body)
            .delay_seconds(delay)
            .send()
            .await
            .during("SendMessage", url)
            .map(drop)
    }
}
