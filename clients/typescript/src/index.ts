export { type EventOptions, isLive, type LaunchOptions } from "./api.js";
export type { ConnectOptions } from "./connection.js";
export { isVigilError, OutputGapError, VigilError } from "./errors.js";
export { type DriveOptions, VigilProcess } from "./process.js";
export type { components, paths } from "./schema.js";
export type { RunInput, RunOutput } from "./streams.js";
export type * from "./types.js";
export { type Command, type SpawnOptions, spawn, type TakeOverOptions, Vigil } from "./vigil.js";
