/** The API's types by name. `schema.ts` is generated from the OpenAPI file. */

import type { components, paths } from "./schema.js";

type Schemas = components["schemas"];

export type Activity = Schemas["Activity"];
export type Affected = Schemas["Affected"];
export type Answer = Schemas["Answer"];
export type Cancel = Schemas["Cancel"];
export type Cause = Schemas["Cause"];
export type Claim = Schemas["Claim"];
export type Code = Schemas["Code"];
export type CommandRequest = Schemas["Command"];
export type EndItem = Schemas["EndItem"];
export type EnvChanges = Omit<Start, "resume">;
export type ErrorBody = Schemas["ErrorBody"];
export type Event = Schemas["Event"];
export type Finished = Schemas["Finished"];
export type Hibernate = Schemas["Hibernate"];
export type Item = Schemas["Item"];
export type ItemKind = Schemas["ItemKind"];
export type ItemState = Schemas["ItemState"];
export type Kill = Schemas["Kill"];
export type LabelChanges = Schemas["LabelChanges"];
export type Launch = Schemas["Launch"];
export type OpenItem = Schemas["OpenItem"];
export type Prune = Schemas["Prune"];
export type Pruned = Schemas["Pruned"];
export type Queue = Schemas["Queue"];
export type QueueChanges = Schemas["QueueChanges"];
export type Relaunch = Schemas["Relaunch"];
export type Requeue = Schemas["Requeue"];
export type Run = Schemas["Run"];
export type Session = Schemas["Session"];
export type Start = Schemas["Start"];
export type State = Schemas["State"];
export type Status = Schemas["Status"];
export type Stop = Schemas["Stop"];
export type Stream = Schemas["Stream"];
export type Taken = Schemas["Taken"];
export type Task = Schemas["Task"];
export type TaskState = Schemas["TaskState"];
export type Track = Schemas["Track"];
export type Written = Schemas["Written"];

type Query<Operation extends { parameters: { query?: unknown } }> = NonNullable<Operation["parameters"]["query"]>;

export type EventFilter = Omit<Query<paths["/v1/events"]["get"]>, "since" | "follow">;
export type HistoryFilter = Query<paths["/v1/history"]["get"]>;
export type InputQuery = Query<paths["/v1/runs/{ref}/input"]["post"]>;
export type ItemFilter = Query<paths["/v1/items"]["get"]>;
export type OutputQuery = Query<paths["/v1/runs/{ref}/output"]["get"]>;
export type RunFilter = Query<paths["/v1/runs"]["get"]>;
export type TaskFilter = Query<paths["/v1/tasks"]["get"]>;
export type WaitTaskQuery = Query<paths["/v1/tasks/{ref}/wait"]["get"]>;
export type WaitLimit = Query<paths["/v1/items/{id}/wait"]["get"]>;
export type WaitQuery = Query<paths["/v1/runs/{ref}/wait"]["get"]>;

/** Every call that can wait takes this. Aborting ends the call, and never the run. */
export interface Abortable {
  signal?: AbortSignal;
}
