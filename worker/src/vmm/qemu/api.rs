//! QMP, QEMU's control protocol: one JSON object a line.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::{sys::process::Process, vmm::name};

/// All that QEMU may say on one connection.
const MAX_REPLY_BYTES: u64 = 256 << 10;

/// Runs one command on a connection of its own, so that an abandoned call leaves nothing behind.
pub async fn execute(process: &Process, command: &str, arguments: Value) -> Result<()> {
    let (reader, mut writer) = process.connect(name::SOCKET).await?.into_split();
    let mut lines = BufReader::new(reader.take(MAX_REPLY_BYTES)).lines();
    for (command, arguments) in [("qmp_capabilities", json!({})), (command, arguments)] {
        // QEMU can deliver the answer to an abandoned command on the next connection.
        let id = rand::random::<u32>();
        let request = json!({"execute": command, "arguments": arguments, "id": id});
        writer.write_all(format!("{request}\n").as_bytes()).await?;
        let reply = loop {
            let line = lines.next_line().await?.context("QEMU hung up")?;
            let message: Value =
                serde_json::from_str(&line).context("QEMU's answer is not JSON")?;
            if message["id"] == id {
                break message;
            }
        };
        if let Some(error) = reply["error"]["desc"].as_str() {
            bail!("QEMU refused `{command}`: {error}");
        }
        ensure!(reply.get("return").is_some(), "QEMU's answer to `{command}` makes no sense");
    }
    Ok(())
}
