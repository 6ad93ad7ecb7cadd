//! Turns a step into requests. Each hook is a new process, so the only state is the open items, read anew each time.

use serde_json::{Value, json};

use super::{Call, ItemEnd, Step, answered_in_agent, as_data, brief, title};
use crate::api::{Code, EndItem, Item, ItemFilter, ItemKind, ItemState, OpenItem, Result, RunId, limits};
use crate::client::Client;

/// Records `step`. Doing so again changes nothing, where the agent gave it an id.
pub async fn record(client: &Client, run: &RunId, session: Option<&str>, step: &Step) -> Result<()> {
    Recorder::new(client, run, session).await?.apply(step).await
}

/// Opens an approval about `call` that can be answered in vigil.
pub async fn ask(client: &Client, run: &RunId, session: Option<&str>, call: &Call, data: &Value) -> Result<Item> {
    Recorder::new(client, run, session).await?.ask(None, call, data, false).await
}

/// Opens the same question as `approval` again, as one that is answered in the agent.
pub async fn mirror_of(client: &Client, approval: &Item) -> Result<Item> {
    let Item { parent, session, title, data, .. } = approval.clone();
    let twin = OpenItem { parent, session, title, data, mirrored: true, ..OpenItem::new(ItemKind::Approval) };
    client.open_item(&approval.run.to_string(), &twin).await
}

/// Records steps in one conversation of one run.
struct Recorder<'a> {
    client: &'a Client,
    run: &'a RunId,
    session: Option<&'a str>,
    /// Its open items, oldest first, each with its data.
    open: Vec<(Item, Value)>,
}

impl<'a> Recorder<'a> {
    async fn new(client: &'a Client, run: &'a RunId, session: Option<&'a str>) -> Result<Self> {
        let mut recorder = Self { client, run, session, open: Vec::new() };
        recorder.open = recorder.list(ItemFilter { open: true, ..ItemFilter::default() }).await?;
        Ok(recorder)
    }

    async fn apply(&self, step: &Step) -> Result<()> {
        match step {
            Step::TurnBegan { id, prompt } => self.begin_turn(id.as_deref(), prompt).await,
            Step::TurnEnded { id, end } => self.end_turn(id.as_deref(), end).await,
            Step::ToolOpened { call, pending } => self.open_tool(call, *pending).await,
            Step::ToolBegan(call) => self.begin_tool(self.tool(call)).await,
            Step::ToolEnded { call, end, verdict } => self.end_tool(call, end, *verdict).await,
            Step::Asked { id, call, data } => self.ask(id.as_deref(), call, data, true).await.map(drop),
            Step::Refused => self.refuse().await,
            Step::Answered { id, end } => self.answer(id, end).await,
            Step::SubagentBegan { id, title, background } => self.begin_subagent(id, title, *background).await,
            Step::SubagentEnded { id, end } => self.end(self.find(ItemKind::Subagent, id), end).await,
            Step::StillWorking(ids) => {
                let gone = |data: &Value| !ids.iter().any(|id| data["id"] == *id);
                self.abandon(|item, data| item.kind == ItemKind::Subagent && item.background && gone(data)).await
            }
            Step::SessionEnded => self.abandon(|item, _| item.parent.is_none() || item.background).await,
        }
    }

    async fn begin_turn(&self, id: Option<&str>, prompt: &str) -> Result<()> {
        self.abandon_strays().await?;
        let turn = OpenItem { supersede: true, title: title(prompt), ..OpenItem::new(ItemKind::Turn) };
        self.add(turn, id, json!({ "prompt": brief(prompt.into()) })).await.map(drop)
    }

    async fn end_turn(&self, id: Option<&str>, end: &ItemEnd) -> Result<()> {
        // The end of a turn that was superseded must not close its successor.
        if let Some(id) = id.filter(|id| self.find(ItemKind::Turn, id).is_none() && id.len() <= limits::KEY_BYTES) {
            let earlier = self.list(ItemFilter { key: Some(id.to_owned()), ..ItemFilter::default() }).await?;
            if !earlier.is_empty() && self.turn().is_some() {
                return Ok(());
            }
        }
        self.end(self.turn(), end).await?;
        self.abandon_strays().await
    }

    async fn open_tool(&self, call: &Call, pending: bool) -> Result<()> {
        if call.id.is_some() && self.tool(call).is_some() {
            return Ok(());
        }
        let parent = self.holder(call).map(|item| item.id.clone());
        let tool = OpenItem { parent, pending, title: title(&call.title), ..OpenItem::new(ItemKind::Tool) };
        self.add(tool, call.id.as_deref(), json!({ "tool": call.tool, "input": call.input })).await.map(drop)
    }

    async fn begin_tool(&self, tool: Option<&Item>) -> Result<()> {
        match tool.filter(|tool| tool.kind == ItemKind::Tool && tool.state == ItemState::Pending) {
            Some(tool) => unless_closed(self.client.begin_item(&tool.id).await),
            None => Ok(()),
        }
    }

    async fn end_tool(&self, call: &Call, end: &ItemEnd, verdict: Option<ItemState>) -> Result<()> {
        let Some(tool) = self.tool(call) else {
            return Ok(());
        };
        if let Some(verdict) = verdict {
            self.note_answer(self.approval_of(tool), verdict).await?;
        }
        self.end(Some(tool), end).await
    }

    /// Records the answer that the user gave in the agent.
    async fn note_answer(&self, approval: Option<&Item>, state: ItemState) -> Result<()> {
        let result = approval.filter(|approval| !approval.mirrored).map(|_| answered_in_agent()).unwrap_or_default();
        match self.end(approval, &ItemEnd { state, result }).await {
            // An isolated agent may give no answer. Its approval then expires with what holds it.
            Err(error) if error.code == Code::Forbidden => Ok(()),
            noted => noted,
        }
    }

    async fn refuse(&self) -> Result<()> {
        let approval = self.of(ItemKind::Approval).find(|(_, data)| data.get("id").is_some()).map(|(item, _)| item);
        self.note_answer(approval, ItemState::Denied).await?;
        let holder = approval.and_then(|approval| approval.parent.as_ref());
        let call = self.of(ItemKind::Tool).map(|(tool, _)| tool).find(|tool| Some(&tool.id) == holder);
        self.end(call, &ItemState::Cancelled.into()).await
    }

    async fn ask(&self, id: Option<&str>, call: &Call, data: &Value, mirrored: bool) -> Result<Item> {
        let tool = self.candidates(call).into_iter().find(|tool| self.approval_of(tool).is_none());
        let approval = OpenItem {
            parent: tool.or(self.holder(call)).map(|item| item.id.clone()),
            title: title(&call.title).or_else(|| tool?.title.clone()),
            mirrored,
            ..OpenItem::new(ItemKind::Approval)
        };
        self.add(approval, id, json!({ "tool": call.tool, "input": call.input, "request": data })).await
    }

    async fn answer(&self, id: &str, end: &ItemEnd) -> Result<()> {
        let approval = self.find(ItemKind::Approval, id);
        self.end(approval, end).await?;
        // Not every agent says that a call began once it was allowed.
        let allowed = approval.filter(|_| end.state == ItemState::Allowed).and_then(|item| item.parent.as_ref());
        self.begin_tool(self.of(ItemKind::Tool).map(|(tool, _)| tool).find(|tool| Some(&tool.id) == allowed)).await
    }

    async fn begin_subagent(&self, id: &str, name: &str, background: bool) -> Result<()> {
        if self.find(ItemKind::Subagent, id).is_some() {
            return Ok(());
        }
        // Claude Code can start the subagent before the call that launched it returns and says so.
        let launching =
            |(_, data): &(Item, Value)| data["tool"] == "Agent" && data["input"]["run_in_background"] != false;
        let subagent = OpenItem {
            parent: self.turn().map(|turn| turn.id.clone()),
            title: title(name),
            background: background || self.of(ItemKind::Tool).any(launching),
            ..OpenItem::new(ItemKind::Subagent)
        };
        self.add(subagent, Some(id), json!({})).await.map(drop)
    }

    fn of(&self, kind: ItemKind) -> impl Iterator<Item = &(Item, Value)> {
        self.open.iter().filter(move |(item, _)| item.kind == kind)
    }

    fn find(&self, kind: ItemKind, id: &str) -> Option<&Item> {
        self.of(kind).find(|(_, data)| data["id"] == id).map(|(item, _)| item)
    }

    fn turn(&self) -> Option<&Item> {
        self.of(ItemKind::Turn).next().map(|(turn, _)| turn)
    }

    /// The item that a call belongs in: its subagent, or else the turn.
    fn holder(&self, call: &Call) -> Option<&Item> {
        call.subagent.as_ref().and_then(|id| self.find(ItemKind::Subagent, id)).or(self.turn())
    }

    fn approval_of(&self, tool: &Item) -> Option<&Item> {
        self.of(ItemKind::Approval).map(|(item, _)| item).find(|item| item.parent.as_ref() == Some(&tool.id))
    }

    fn tool(&self, call: &Call) -> Option<&Item> {
        self.candidates(call).into_iter().next()
    }

    /// The open calls that `call` can mean, likeliest first. Without an id that is the newest of the same tool and
    /// input, and then of the same tool, because another hook may have rewritten the input.
    fn candidates(&self, call: &Call) -> Vec<&Item> {
        if let Some(id) = &call.id {
            return self.find(ItemKind::Tool, id).into_iter().collect();
        }
        let same_tool = |data: &Value| call.tool.as_ref().is_none_or(|tool| data["tool"] == *tool);
        let mut tools: Vec<_> = self.of(ItemKind::Tool).filter(|(_, data)| same_tool(data)).collect();
        tools.sort_by_key(|(_, data)| data["input"] == call.input);
        tools.into_iter().rev().map(|(tool, _)| tool).collect()
    }

    async fn list(&self, filter: ItemFilter) -> Result<Vec<(Item, Value)>> {
        let filter = ItemFilter { run: Some(self.run.to_string()), session: self.session.map(str::to_owned), ..filter };
        let items = self.client.items(&filter).await?.into_iter().filter(|item| item.session == filter.session);
        let data = |item: &Item| serde_json::from_str(item.data.as_ref()?.get()).ok();
        Ok(items.map(|item| (data(&item).unwrap_or_default(), item)).map(|(data, item)| (item, data)).collect())
    }

    /// Opens an item. The agent's id is kept in its data, and is its key too unless the agent has used it elsewhere.
    async fn add(&self, mut request: OpenItem, id: Option<&str>, mut data: Value) -> Result<Item> {
        data["id"] = id.into();
        request.data = as_data(&data);
        request.session = self.session.map(str::to_owned);
        request.key = id.filter(|id| (1..=limits::KEY_BYTES).contains(&id.len())).map(str::to_owned);
        let run = self.run.to_string();
        let item = self.client.open_item(&run, &request).await?;
        let resumed = matches!(item.kind, ItemKind::Turn | ItemKind::Subagent) && !item.state.is_open();
        if resumed || (item.kind, &item.session, &item.parent) != (request.kind, &request.session, &request.parent) {
            return self.client.open_item(&run, &OpenItem { key: None, ..request }).await;
        }
        Ok(item)
    }

    async fn end(&self, item: Option<&Item>, end: &ItemEnd) -> Result<()> {
        let Some(item) = item else {
            return Ok(());
        };
        let request = EndItem { state: Some(end.state), result: as_data(&end.result) };
        unless_closed(self.client.end_item(&item.id, &request).await)
    }

    /// Closes work that no turn holds, as when another hook made the agent go on after its turn had ended.
    async fn abandon_strays(&self) -> Result<()> {
        self.abandon(|item, _| item.kind != ItemKind::Turn && item.parent.is_none() && !item.background).await
    }

    /// Closes the chosen items among those that a mirror opened, whose data always has an `id` field.
    async fn abandon(&self, chosen: impl Fn(&Item, &Value) -> bool) -> Result<()> {
        for (item, _) in self.open.iter().filter(|(item, data)| data.get("id").is_some() && chosen(item, data)) {
            self.end(Some(item), &item.state.abandoned(item.kind).into()).await?;
        }
        Ok(())
    }
}

/// An item that is closed already is no failure: another client, or its run's end, may have closed it.
fn unless_closed(answer: Result<Item>) -> Result<()> {
    match answer {
        Err(error) if !matches!(error.code, Code::ItemClosed | Code::ApprovalExpired) => Err(error),
        _ => Ok(()),
    }
}
