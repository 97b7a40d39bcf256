//! Holds a watch on unschedulable pods, a minute at a time.

use serde_json::json;
use spotfall_aws::EksTokens;
use spotfall_engine::handlers::PodWatch;
use spotfall_functions::{Error, Function, QUICK_CALLS};
use spotfall_kubernetes::ApiServers;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let function = Function::start(QUICK_CALLS).await?;
    let (specs, table) = (&function.specs()?, &function.state()?);
    let kubernetes = &ApiServers(EksTokens::new(&function.aws));
    function
        .serve(async |context, event| Ok(json!(PodWatch { context, specs, table, kubernetes }.handle(event).await?)))
        .await
}
