//! Accepts or refuses specs as they are written.

use serde_json::json;
use spotfall_aws::Ec2Client;
use spotfall_engine::handlers::SpecChange;
use spotfall_functions::{Error, Function, QUICK_CALLS};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let function = Function::start(QUICK_CALLS).await?;
    let (specs, table) = (&function.specs()?, &function.state()?);
    let ec2 = &Ec2Client::new(&function.aws);
    function
        .serve(async |context, batch| Ok(json!(SpecChange { context, specs, table, ec2 }.handle(batch).await)))
        .await
}
