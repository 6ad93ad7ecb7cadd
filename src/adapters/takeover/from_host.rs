//! What becomes of each line that a host writes. The first host's all reach the agent unchanged.

use super::dialect::{Form, Id, Message, Purpose};
use super::{Awaited, Bytes, Exchange, Outgoing, Prompt, Protocol, lines};
use crate::adapters::acp::Side;

/// The most prompts that are remembered, should an agent never say that their turns have ended.
const PROMPTS: usize = 256;

impl Exchange {
    pub(super) fn take_input(&mut self, bytes: &[u8]) {
        match self.protocol {
            None => {
                self.host_line.0.extend_from_slice(bytes);
                let begun = &self.host_line.0;
                if !begun.starts_with(b"{") || begun.len() > super::LINE_BYTES {
                    self.decide(Protocol::Bytes);
                } else if bytes.contains(&b'\n') {
                    self.decide(Protocol::of_first_line(begun.split(|byte| *byte == b'\n').next().unwrap_or(begun)));
                }
            }
            Some(Protocol::Bytes) => self.to_agent.0.extend_from_slice(bytes),
            Some(protocol) => {
                for line in lines(&mut self.host_line, bytes) {
                    self.take_host_line(protocol.read(&line), line);
                }
            }
        }
    }

    pub(super) fn decide(&mut self, protocol: Protocol) {
        self.protocol = Some(protocol);
        let begun = std::mem::take(&mut self.host_line.0);
        self.take_input(&begun);
    }

    fn take_host_line(&mut self, message: Message, mut line: Vec<u8>) {
        let request = if let Form::Request(id) = &message.form { Some(id) } else { None };
        let is_repeat = self.host > 0 && self.take_repeat(&message, request);
        self.note_progress(&message);
        if is_repeat {
            return;
        }
        let number = self.number();
        if let Purpose::Prompt { id, content } = &message.purpose {
            let (id, content, session) = (id.clone(), content.clone(), message.session.clone());
            self.add_prompt(Prompt { number, host: self.host, session, id, content, ..Prompt::default() });
        }
        match message.form {
            Form::Request(id) => {
                let is_taken = self.host > 0 && self.awaited.iter().any(|request| request.agent_id == id.text);
                let agent_id = if is_taken { format!("\"vigil-{number}\"") } else { id.text.clone() };
                line = id.replace(&line, &agent_id);
                let Message { purpose, session, .. } = message;
                let line = matches!(purpose, Purpose::Prompt { .. }).then(|| Bytes(line.clone()));
                self.awaited.push(Awaited { number, agent_id, host_id: Some(id.text), purpose, session, line });
            }
            Form::Answer { id, .. } => self.close_request(&id.text),
            Form::Withdrawal(id) => {
                match self.awaited.iter().find(|request| request.host_id.as_ref() == Some(&id.text)) {
                    Some(request) => line = id.replace(&line, &request.agent_id),
                    // To the agent, this id would mean another host's request.
                    None if self.awaited.iter().any(|request| request.agent_id == id.text) => return,
                    None => {}
                }
            }
            Form::Notice => {}
        }
        self.to_agent.0.extend_from_slice(&line);
        self.seen.push((Side::Editor, number, line));
    }

    /// Notes how far the present host has come.
    fn note_progress(&mut self, message: &Message) {
        self.has_session |= message.session.is_some() || matches!(message.purpose, Purpose::NewSession { .. });
        let place = self.sessions.iter().position(|session| Some(&session.id) == message.session.as_ref());
        match (&message.purpose, place) {
            (Purpose::Handshake, _) => self.has_greeted = true,
            (Purpose::Ready, _) => self.was_ready = true,
            (Purpose::CloseSession, Some(place)) => drop(self.sessions.remove(place)),
            (Purpose::Prompt { .. }, place) => {
                self.holding = false;
                place.into_iter().for_each(|place| self.sessions[place..].rotate_left(1));
            }
            _ => {}
        }
    }

    /// Deals with a message that the agent has had from an earlier host. False if it is new, and must be sent.
    fn take_repeat(&mut self, message: &Message, request: Option<&Id>) -> bool {
        let known = match (&message.purpose, request) {
            (Purpose::Ready, _) => return self.was_ready,
            (Purpose::Prompt { id, content }, _) => return self.take_repeated_prompt(message, id, content, request),
            (Purpose::Handshake, Some(_)) if !self.has_greeted => self.greeting.clone(),
            // Only a host's first session is the one that it came back for.
            (Purpose::NewSession { .. }, Some(_)) if !self.has_session => {
                let session = self.sessions.iter().rfind(|session| session.made.as_ref() == Some(&message.purpose));
                session.map(|session| session.answer.clone())
            }
            (Purpose::ResumeSession, Some(_)) if self.protocol == Some(Protocol::Acp) => self.load(&message.session),
            _ => return false,
        };
        let Some(id) = request else {
            return false;
        };
        let is_same = |request: &&mut Awaited| {
            request.host_id.is_none() && (&request.purpose, &request.session) == (&message.purpose, &message.session)
        };
        if let Some(answer) = known {
            let answer = self.answer_with(&answer.0, &id.text, Vec::new());
            self.to_host.push_back(answer);
        } else if let Some(request) = self.awaited.iter_mut().find(is_same) {
            request.host_id = Some(id.text.clone());
        } else {
            return false;
        }
        true
    }

    /// The stored answer, for an ACP session that is in use: loading it would put a copy in its place.
    /// An idle one is left to the agent, which replays its history.
    fn load(&mut self, id: &Option<String>) -> Option<Bytes> {
        let is_open = |prompt: &Prompt| prompt.session == *id && prompt.host < self.host && prompt.heard_by.is_none();
        let session = self.sessions.iter().find(|session| Some(&session.id) == id.as_ref());
        let answer = session.filter(|_| self.prompts.iter().any(is_open)).map(|session| session.answer.clone());
        // The history has to come before the answer, so nothing can be held back.
        self.holding &= answer.is_some();
        answer
    }

    fn take_repeated_prompt(&mut self, of: &Message, id: &Option<String>, content: &str, request: Option<&Id>) -> bool {
        let host = self.host;
        let is_same = |prompt: &&mut Prompt| match (&prompt.id, id) {
            _ if prompt.host == host || prompt.session != of.session => false,
            (Some(old), Some(new)) => old == new,
            // A host that has read the outcome means the same words anew.
            _ => prompt.content == content && prompt.heard_by != Some(host),
        };
        let Some(prompt) = self.prompts.iter_mut().find(is_same) else {
            return false;
        };
        let was_heard = prompt.heard_by.take().is_some();
        prompt.host = host;
        let Prompt { number, answer, ending, is_over, .. } = prompt.clone();
        match (request, answer) {
            (None, _) => {}
            (Some(id), None) => {
                let request = self.awaited.iter_mut().find(|request| request.number == number);
                request.into_iter().for_each(|request| request.host_id = Some(id.text.clone()));
            }
            // The answer is the turn's last word, or else its first.
            (Some(id), Some(answer)) if is_over && ending.is_none() => {
                let answer = self.answer_with(&answer.0, &id.text, vec![number]);
                self.to_host.push_back(answer);
            }
            (Some(id), Some(answer)) => {
                let answer = self.answer_with(&answer.0, &id.text, Vec::new());
                self.to_host.push_front(answer);
            }
        }
        if let Some(bytes) = ending.filter(|_| was_heard) {
            let again = Outgoing { number: self.number(), bytes, settles: vec![number], ..Outgoing::default() };
            self.to_host.push_back(again);
        }
        true
    }

    /// A host that sends a new prompt has gone past the earlier ones of that session.
    fn add_prompt(&mut self, new: Prompt) {
        let is_unread = |number| self.to_host.iter().any(|message| message.settles.contains(&number));
        self.prompts.retain(|old| old.session != new.session || !old.is_over || is_unread(old.number));
        for old in self.prompts.iter_mut().filter(|old| old.session == new.session && old.id.is_none()) {
            old.host = new.host;
        }
        self.prompts.drain(..self.prompts.len().saturating_sub(PROMPTS - 1));
        self.prompts.push(new);
    }
}
