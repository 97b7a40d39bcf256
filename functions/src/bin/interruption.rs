//! Records Spot notices, and wakes clusters on instance events.

use serde_json::json;
use spotfall_aws::{AutoScalingClient, Ec2Client};
use spotfall_engine::handlers::Interruption;
use spotfall_functions::{Error, Function, QUICK_CALLS};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let function = Function::start(QUICK_CALLS).await?;
    let table = &function.state()?;
    let (ec2, auto_scaling) = (&Ec2Client::new(&function.aws), &AutoScalingClient::new(&function.aws));
    function
        .serve(async |context, event| {
            Ok(json!(Interruption { context, table, ec2, auto_scaling }.handle(event).await?))
        })
        .await
}
