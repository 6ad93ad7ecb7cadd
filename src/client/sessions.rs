//! Requests about an agent's conversation.

use super::{Client, Request, Retry, fresh_key, run_path};
use crate::api::{Code, EnvChanges, Hibernate, Result, Run, Session, Start, header};

impl Client {
    /// Says which conversation a run's agent is in.
    pub async fn report_session(&self, reference: &str, session: &Session) -> Result<Run> {
        self.call(Request::post(run_path(reference, "/session")).json(session)?.retry(Retry::Safe)).await
    }

    /// Ends an idle agent's processes, and keeps its conversation for [`Self::start_as`].
    pub async fn hibernate(&self, reference: &str, hibernate: &Hibernate) -> Result<Run> {
        self.call(Request::post(run_path(reference, "/hibernate")).json(hibernate)?.retry(Retry::Safe)).await
    }

    /// As [`Self::start`], with changes to the agent's environment or in its last conversation.
    pub async fn start_as(&self, reference: &str, start: &Start) -> Result<Run> {
        if !start.resume {
            let changes = EnvChanges { env: start.env.clone(), unset_env: start.unset_env.clone() };
            return self.start_with(reference, &changes).await;
        }
        // The oldest daemon reads no body here, and would begin a new conversation in silence. It knows of none.
        let last = self.inspect(reference).await?;
        if last.session.is_none() {
            return Err(Code::Unsupported.error(crate::rules::hibernation::no_conversation(&last.name)));
        }
        let request = Request::post(run_path(reference, "/start")).header(header::IDEMPOTENCY_KEY, &fresh_key())?;
        self.call(request.json(start)?.retry(Retry::Safe).launches(true)).await
    }
}
