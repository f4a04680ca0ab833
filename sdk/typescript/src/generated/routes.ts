// Generated from docs/openapi.json by `npm run generate`. Do not edit.

import type { Page } from "../http/pager.ts";
import type * as models from "./models.ts";

export interface Operations {
  health: { path: []; params: unknown; result: undefined };
  readiness: { path: []; params: unknown; result: undefined };
  clear_build_cache: { path: []; params: unknown; result: undefined };
  get_build_file: { path: [name: string]; params: unknown; result: models.BuildFile };
  put_build_file: { path: [name: string]; params: unknown; result: models.BuildFile };
  get_build: { path: [build: string]; params: unknown; result: models.Build };
  cancel_build: { path: [build: string]; params: unknown; result: models.Build };
  follow_build: { path: [build: string]; params: unknown; result: undefined };
  build_log: { path: [build: string]; params: unknown; result: Page<models.BuildLine> };
  get_cluster: { path: []; params: unknown; result: models.Cluster };
  list_backups: { path: []; params: unknown; result: Page<models.Backup> };
  take_backup: { path: []; params: unknown; result: models.Backup };
  delete_backup: { path: [backup: string]; params: unknown; result: undefined };
  list_classes: { path: []; params: unknown; result: Page<models.ClassUse> };
  collect: { path: []; params: unknown; result: models.Collection };
  release_collection: { path: []; params: unknown; result: undefined };
  list_cluster_events: { path: []; params: models.ListClusterEventsQuery; result: Page<models.LifecycleEvent> };
  list_keys: { path: []; params: models.ListKeysQuery; result: Page<models.Key> };
  create_key: { path: []; params: models.CreateKey; result: models.NewKey };
  revoke_key: { path: [key: string]; params: unknown; result: undefined };
  list_members: { path: []; params: unknown; result: Page<models.Member> };
  add_member: { path: []; params: models.AddMember; result: models.Member };
  remove_member: { path: [member: string]; params: unknown; result: undefined };
  revoke_node: { path: []; params: models.RevokeNode; result: models.Revocation };
  list_tenants: { path: []; params: unknown; result: Page<models.Tenant> };
  get_tenant: { path: [tenant: string]; params: unknown; result: models.Tenant };
  set_tenant: { path: [tenant: string]; params: models.SetQuota; result: models.Tenant };
  set_defaults: { path: [tenant: string]; params: models.SetDefaults; result: models.Tenant };
  set_maxima: { path: [tenant: string]; params: models.SetMaxima; result: models.Tenant };
  verify: { path: []; params: unknown; result: models.Verification };
  list_workers: { path: []; params: unknown; result: Page<models.Worker> };
  get_worker: { path: [worker: string]; params: unknown; result: models.Worker };
  cordon: { path: [worker: string]; params: models.ChangeWorker; result: models.WorkerChange };
  declare_lost: { path: [worker: string]; params: models.ChangeWorker; result: models.WorkerChange };
  drain: { path: [worker: string]; params: models.ChangeWorker; result: models.WorkerChange };
  list_worker_sandboxes: { path: [worker: string]; params: unknown; result: Page<models.WorkerSandbox> };
  uncordon: { path: [worker: string]; params: models.ChangeWorker; result: models.WorkerChange };
  follow_changes: { path: []; params: models.FollowChangesQuery; result: undefined };
  list_events: { path: []; params: models.ListEventsQuery; result: Page<models.LifecycleEvent> };
  get_own_key: { path: []; params: unknown; result: models.Key };
  list_child_keys: { path: []; params: models.ListChildKeysQuery; result: Page<models.Key> };
  create_child_key: { path: []; params: models.CreateChildKey; result: models.NewKey };
  revoke_child_key: { path: [key: string]; params: unknown; result: undefined };
  list_pools: { path: []; params: unknown; result: Page<models.Pool> };
  set_pool: { path: [template: string]; params: models.SetPool; result: models.Pool };
  list_sandboxes: { path: []; params: models.ListSandboxesQuery; result: Page<models.Sandbox> };
  create_sandbox: { path: []; params: models.CreateSandbox; result: models.Sandbox };
  delete_sandboxes: { path: []; params: models.DeleteSandboxesQuery; result: Page<models.Sandbox> };
  get_sandbox: { path: [sandbox: string]; params: unknown; result: models.Sandbox };
  delete_sandbox: { path: [sandbox: string]; params: unknown; result: undefined };
  update_sandbox: { path: [sandbox: string]; params: models.UpdateSandbox; result: models.Sandbox };
  read_archive: { path: [sandbox: string]; params: models.ReadArchiveQuery; result: undefined };
  write_archive: { path: [sandbox: string]; params: models.WriteArchiveQuery; result: undefined };
  branch: { path: [sandbox: string]; params: models.BranchSandbox; result: models.Branches };
  list_commands: { path: [sandbox: string]; params: models.ListCommandsQuery; result: Page<models.Command> };
  run_command: { path: [sandbox: string]; params: models.RunCommand; result: models.CommandResult | models.Command };
  get_command: { path: [sandbox: string, command: string]; params: models.GetCommandQuery; result: models.Command };
  follow_command: { path: [sandbox: string, command: string]; params: models.FollowCommandQuery; result: undefined };
  resize_terminal: { path: [sandbox: string, command: string]; params: models.TerminalSize; result: undefined };
  signal_command: { path: [sandbox: string, command: string]; params: models.SendSignal; result: undefined };
  write_stdin: { path: [sandbox: string, command: string]; params: models.WriteStdinQuery; result: undefined };
  diff_sandbox: { path: [sandbox: string]; params: models.DiffSandboxQuery; result: Page<models.DiffEntry> };
  read_file: { path: [sandbox: string]; params: models.ReadFileQuery; result: undefined };
  write_file: { path: [sandbox: string]; params: models.WriteFileQuery; result: undefined };
  remove_file: { path: [sandbox: string]; params: models.RemoveFileQuery; result: undefined };
  list_folder: { path: [sandbox: string]; params: models.ListFolderQuery; result: Page<models.Entry> };
  make_folder: { path: [sandbox: string]; params: models.MakeFolder; result: models.Entry };
  move_file: { path: [sandbox: string]; params: models.MoveFile; result: models.Entry };
  stat_file: { path: [sandbox: string]; params: models.StatFileQuery; result: models.Entry };
  watch_folder: { path: [sandbox: string]; params: models.WatchFolderQuery; result: undefined };
  get_sandbox_lineage: { path: [sandbox: string]; params: unknown; result: models.Lineage };
  get_metrics: { path: [sandbox: string]; params: unknown; result: models.Metrics };
  list_metrics: { path: [sandbox: string]; params: models.ListMetricsQuery; result: Page<models.MetricSample> };
  set_network: { path: [sandbox: string]; params: models.Network; result: models.Sandbox };
  network_log: { path: [sandbox: string]; params: unknown; result: Page<models.NetworkRecord> };
  get_sandbox_patch: { path: [sandbox: string]; params: models.GetSandboxPatchQuery; result: undefined };
  pause: { path: [sandbox: string]; params: unknown; result: models.Sandbox };
  open_tunnel: { path: [sandbox: string, port: string]; params: unknown; result: undefined };
  create_port_url: { path: [sandbox: string, port: string]; params: models.CreatePortUrl; result: models.PortUrl };
  resume: { path: [sandbox: string]; params: models.ResumeSandbox; result: models.Sandbox };
  rollback: { path: [sandbox: string]; params: models.RollbackSandbox; result: models.Sandbox };
  list_shares: { path: [sandbox: string]; params: models.ListSharesQuery; result: Page<models.Key> };
  create_share: { path: [sandbox: string]; params: models.CreateShare; result: models.NewShare };
  create_snapshot: { path: [sandbox: string]; params: models.CreateSnapshot; result: models.Snapshot };
  suspend: { path: [sandbox: string]; params: unknown; result: models.Sandbox };
  list_steps: { path: [sandbox: string]; params: models.ListStepsQuery; result: Page<models.Step> };
  revoke_tokens: { path: [sandbox: string]; params: unknown; result: undefined };
  undo: { path: [sandbox: string]; params: models.UndoSteps; result: models.Sandbox };
  list_secrets: { path: []; params: unknown; result: Page<models.Secret> };
  set_secret: { path: [name: string]; params: models.SetSecret; result: undefined };
  delete_secret: { path: [name: string]; params: unknown; result: undefined };
  sign_in: { path: []; params: models.SignIn; result: models.NewKey };
  create_sign_in_code: { path: []; params: unknown; result: models.SignInCode };
  list_snapshots: { path: []; params: models.ListSnapshotsQuery; result: Page<models.Snapshot> };
  get_snapshot: { path: [snapshot: string]; params: unknown; result: models.Snapshot };
  delete_snapshot: { path: [snapshot: string]; params: unknown; result: undefined };
  read_snapshot_archive: { path: [snapshot: string]; params: models.ReadSnapshotArchiveQuery; result: undefined };
  diff_snapshot: { path: [snapshot: string]; params: models.DiffSnapshotQuery; result: Page<models.DiffEntry> };
  export_disk: { path: [snapshot: string]; params: unknown; result: undefined };
  read_snapshot_file: { path: [snapshot: string]; params: models.ReadSnapshotFileQuery; result: undefined };
  list_snapshot_folder: { path: [snapshot: string]; params: models.ListSnapshotFolderQuery; result: Page<models.Entry> };
  stat_snapshot_file: { path: [snapshot: string]; params: models.StatSnapshotFileQuery; result: models.Entry };
  keep_snapshot: { path: [snapshot: string]; params: models.CreateSnapshot; result: models.Snapshot };
  get_snapshot_lineage: { path: [snapshot: string]; params: unknown; result: models.Lineage };
  get_snapshot_patch: { path: [snapshot: string]; params: models.GetSnapshotPatchQuery; result: undefined };
  list_templates: { path: []; params: unknown; result: Page<models.Template> };
  get_template: { path: [name: string]; params: unknown; result: models.Template };
  delete_template: { path: [name: string]; params: unknown; result: undefined };
  list_builds: { path: [name: string]; params: unknown; result: Page<models.Build> };
  build_template: { path: [name: string]; params: models.BuildTemplate; result: models.Build };
  set_tag: { path: [name: string, tag: string]; params: models.SetTag; result: models.Build };
  delete_tag: { path: [name: string, tag: string]; params: unknown; result: undefined };
  get_own_tenant: { path: []; params: unknown; result: models.Tenant };
  set_own_defaults: { path: []; params: models.SetDefaults; result: models.Tenant };
  get_usage: { path: []; params: models.GetUsageQuery; result: models.UsageReport };
  list_volumes: { path: []; params: models.ListVolumesQuery; result: Page<models.Volume> };
  create_volume: { path: []; params: models.CreateVolume; result: models.Volume };
  get_volume: { path: [volume: string]; params: unknown; result: models.Volume };
  delete_volume: { path: [volume: string]; params: unknown; result: undefined };
  read_volume_archive: { path: [volume: string]; params: models.ReadVolumeArchiveQuery; result: undefined };
  write_volume_archive: { path: [volume: string]; params: models.WriteVolumeArchiveQuery; result: undefined };
  read_volume_file: { path: [volume: string]; params: models.ReadVolumeFileQuery; result: undefined };
  write_volume_file: { path: [volume: string]; params: models.WriteVolumeFileQuery; result: undefined };
  remove_volume_file: { path: [volume: string]; params: models.RemoveVolumeFileQuery; result: undefined };
  list_volume_folder: { path: [volume: string]; params: models.ListVolumeFolderQuery; result: Page<models.Entry> };
  make_volume_folder: { path: [volume: string]; params: models.MakeFolder; result: models.Entry };
  move_volume_file: { path: [volume: string]; params: models.MoveFile; result: models.Entry };
  stat_volume_file: { path: [volume: string]; params: models.StatVolumeFileQuery; result: models.Entry };
  rollback_volume: { path: [volume: string]; params: models.RollbackVolume; result: models.Volume };
  list_volume_versions: { path: [volume: string]; params: models.ListVolumeVersionsQuery; result: Page<models.VolumeVersion> };
  create_volume_version: { path: [volume: string]; params: models.CreateVolumeVersion; result: models.VolumeVersion };
  get_volume_version: { path: [volume: string, version: string]; params: unknown; result: models.VolumeVersion };
  delete_volume_version: { path: [volume: string, version: string]; params: unknown; result: undefined };
  list_webhooks: { path: []; params: unknown; result: Page<models.Webhook> };
  create_webhook: { path: []; params: models.CreateWebhook; result: models.NewWebhook };
  get_webhook: { path: [webhook: string]; params: unknown; result: models.Webhook };
  delete_webhook: { path: [webhook: string]; params: unknown; result: undefined };
  update_webhook: { path: [webhook: string]; params: models.UpdateWebhook; result: models.Webhook };
  list_deliveries: { path: [webhook: string]; params: models.ListDeliveriesQuery; result: Page<models.Delivery> };
}

export type Route = [method: string, path: string, hasJsonBody: boolean];

export const routes: Record<keyof Operations, Route> = {
  health: ["GET","/healthz",false],
  readiness: ["GET","/readyz",false],
  clear_build_cache: ["DELETE","/v1/build-cache",false],
  get_build_file: ["GET","/v1/build-files/{name}",false],
  put_build_file: ["PUT","/v1/build-files/{name}",false],
  get_build: ["GET","/v1/builds/{build}",false],
  cancel_build: ["POST","/v1/builds/{build}/cancel",false],
  follow_build: ["GET","/v1/builds/{build}/events",false],
  build_log: ["GET","/v1/builds/{build}/log",false],
  get_cluster: ["GET","/v1/cluster",false],
  list_backups: ["GET","/v1/cluster/backups",false],
  take_backup: ["POST","/v1/cluster/backups",false],
  delete_backup: ["DELETE","/v1/cluster/backups/{backup}",false],
  list_classes: ["GET","/v1/cluster/classes",false],
  collect: ["POST","/v1/cluster/collect",false],
  release_collection: ["POST","/v1/cluster/collect/release",false],
  list_cluster_events: ["GET","/v1/cluster/events",false],
  list_keys: ["GET","/v1/cluster/keys",false],
  create_key: ["POST","/v1/cluster/keys",true],
  revoke_key: ["DELETE","/v1/cluster/keys/{key}",false],
  list_members: ["GET","/v1/cluster/members",false],
  add_member: ["POST","/v1/cluster/members",true],
  remove_member: ["DELETE","/v1/cluster/members/{member}",false],
  revoke_node: ["POST","/v1/cluster/revocations",true],
  list_tenants: ["GET","/v1/cluster/tenants",false],
  get_tenant: ["GET","/v1/cluster/tenants/{tenant}",false],
  set_tenant: ["PUT","/v1/cluster/tenants/{tenant}",true],
  set_defaults: ["PUT","/v1/cluster/tenants/{tenant}/defaults",true],
  set_maxima: ["PUT","/v1/cluster/tenants/{tenant}/maxima",true],
  verify: ["POST","/v1/cluster/verify",false],
  list_workers: ["GET","/v1/cluster/workers",false],
  get_worker: ["GET","/v1/cluster/workers/{worker}",false],
  cordon: ["POST","/v1/cluster/workers/{worker}/cordon",true],
  declare_lost: ["POST","/v1/cluster/workers/{worker}/declare-lost",true],
  drain: ["POST","/v1/cluster/workers/{worker}/drain",true],
  list_worker_sandboxes: ["GET","/v1/cluster/workers/{worker}/sandboxes",false],
  uncordon: ["POST","/v1/cluster/workers/{worker}/uncordon",true],
  follow_changes: ["GET","/v1/events",false],
  list_events: ["GET","/v1/events/history",false],
  get_own_key: ["GET","/v1/key",false],
  list_child_keys: ["GET","/v1/keys",false],
  create_child_key: ["POST","/v1/keys",true],
  revoke_child_key: ["DELETE","/v1/keys/{key}",false],
  list_pools: ["GET","/v1/pools",false],
  set_pool: ["PUT","/v1/pools/{template}",true],
  list_sandboxes: ["GET","/v1/sandboxes",false],
  create_sandbox: ["POST","/v1/sandboxes",true],
  delete_sandboxes: ["DELETE","/v1/sandboxes",false],
  get_sandbox: ["GET","/v1/sandboxes/{sandbox}",false],
  delete_sandbox: ["DELETE","/v1/sandboxes/{sandbox}",false],
  update_sandbox: ["PATCH","/v1/sandboxes/{sandbox}",true],
  read_archive: ["GET","/v1/sandboxes/{sandbox}/archive",false],
  write_archive: ["PUT","/v1/sandboxes/{sandbox}/archive",false],
  branch: ["POST","/v1/sandboxes/{sandbox}/branch",true],
  list_commands: ["GET","/v1/sandboxes/{sandbox}/commands",false],
  run_command: ["POST","/v1/sandboxes/{sandbox}/commands",true],
  get_command: ["GET","/v1/sandboxes/{sandbox}/commands/{command}",false],
  follow_command: ["GET","/v1/sandboxes/{sandbox}/commands/{command}/events",false],
  resize_terminal: ["POST","/v1/sandboxes/{sandbox}/commands/{command}/resize",true],
  signal_command: ["POST","/v1/sandboxes/{sandbox}/commands/{command}/signal",true],
  write_stdin: ["POST","/v1/sandboxes/{sandbox}/commands/{command}/stdin",false],
  diff_sandbox: ["GET","/v1/sandboxes/{sandbox}/diff",false],
  read_file: ["GET","/v1/sandboxes/{sandbox}/files",false],
  write_file: ["PUT","/v1/sandboxes/{sandbox}/files",false],
  remove_file: ["DELETE","/v1/sandboxes/{sandbox}/files",false],
  list_folder: ["GET","/v1/sandboxes/{sandbox}/files/list",false],
  make_folder: ["POST","/v1/sandboxes/{sandbox}/files/mkdir",true],
  move_file: ["POST","/v1/sandboxes/{sandbox}/files/move",true],
  stat_file: ["GET","/v1/sandboxes/{sandbox}/files/stat",false],
  watch_folder: ["GET","/v1/sandboxes/{sandbox}/files/watch",false],
  get_sandbox_lineage: ["GET","/v1/sandboxes/{sandbox}/lineage",false],
  get_metrics: ["GET","/v1/sandboxes/{sandbox}/metrics",false],
  list_metrics: ["GET","/v1/sandboxes/{sandbox}/metrics/series",false],
  set_network: ["PUT","/v1/sandboxes/{sandbox}/network",true],
  network_log: ["GET","/v1/sandboxes/{sandbox}/network/log",false],
  get_sandbox_patch: ["GET","/v1/sandboxes/{sandbox}/patch",false],
  pause: ["POST","/v1/sandboxes/{sandbox}/pause",false],
  open_tunnel: ["GET","/v1/sandboxes/{sandbox}/ports/{port}/tunnel",false],
  create_port_url: ["POST","/v1/sandboxes/{sandbox}/ports/{port}/url",true],
  resume: ["POST","/v1/sandboxes/{sandbox}/resume",true],
  rollback: ["POST","/v1/sandboxes/{sandbox}/rollback",true],
  list_shares: ["GET","/v1/sandboxes/{sandbox}/shares",false],
  create_share: ["POST","/v1/sandboxes/{sandbox}/shares",true],
  create_snapshot: ["POST","/v1/sandboxes/{sandbox}/snapshots",true],
  suspend: ["POST","/v1/sandboxes/{sandbox}/suspend",false],
  list_steps: ["GET","/v1/sandboxes/{sandbox}/timeline",false],
  revoke_tokens: ["POST","/v1/sandboxes/{sandbox}/tokens/revoke",false],
  undo: ["POST","/v1/sandboxes/{sandbox}/undo",true],
  list_secrets: ["GET","/v1/secrets",false],
  set_secret: ["PUT","/v1/secrets/{name}",true],
  delete_secret: ["DELETE","/v1/secrets/{name}",false],
  sign_in: ["POST","/v1/sign-in",true],
  create_sign_in_code: ["POST","/v1/sign-in/codes",false],
  list_snapshots: ["GET","/v1/snapshots",false],
  get_snapshot: ["GET","/v1/snapshots/{snapshot}",false],
  delete_snapshot: ["DELETE","/v1/snapshots/{snapshot}",false],
  read_snapshot_archive: ["GET","/v1/snapshots/{snapshot}/archive",false],
  diff_snapshot: ["GET","/v1/snapshots/{snapshot}/diff",false],
  export_disk: ["GET","/v1/snapshots/{snapshot}/disk",false],
  read_snapshot_file: ["GET","/v1/snapshots/{snapshot}/files",false],
  list_snapshot_folder: ["GET","/v1/snapshots/{snapshot}/files/list",false],
  stat_snapshot_file: ["GET","/v1/snapshots/{snapshot}/files/stat",false],
  keep_snapshot: ["POST","/v1/snapshots/{snapshot}/keep",true],
  get_snapshot_lineage: ["GET","/v1/snapshots/{snapshot}/lineage",false],
  get_snapshot_patch: ["GET","/v1/snapshots/{snapshot}/patch",false],
  list_templates: ["GET","/v1/templates",false],
  get_template: ["GET","/v1/templates/{name}",false],
  delete_template: ["DELETE","/v1/templates/{name}",false],
  list_builds: ["GET","/v1/templates/{name}/builds",false],
  build_template: ["POST","/v1/templates/{name}/builds",true],
  set_tag: ["PUT","/v1/templates/{name}/tags/{tag}",true],
  delete_tag: ["DELETE","/v1/templates/{name}/tags/{tag}",false],
  get_own_tenant: ["GET","/v1/tenant",false],
  set_own_defaults: ["PUT","/v1/tenant/defaults",true],
  get_usage: ["GET","/v1/usage",false],
  list_volumes: ["GET","/v1/volumes",false],
  create_volume: ["POST","/v1/volumes",true],
  get_volume: ["GET","/v1/volumes/{volume}",false],
  delete_volume: ["DELETE","/v1/volumes/{volume}",false],
  read_volume_archive: ["GET","/v1/volumes/{volume}/archive",false],
  write_volume_archive: ["PUT","/v1/volumes/{volume}/archive",false],
  read_volume_file: ["GET","/v1/volumes/{volume}/files",false],
  write_volume_file: ["PUT","/v1/volumes/{volume}/files",false],
  remove_volume_file: ["DELETE","/v1/volumes/{volume}/files",false],
  list_volume_folder: ["GET","/v1/volumes/{volume}/files/list",false],
  make_volume_folder: ["POST","/v1/volumes/{volume}/files/mkdir",true],
  move_volume_file: ["POST","/v1/volumes/{volume}/files/move",true],
  stat_volume_file: ["GET","/v1/volumes/{volume}/files/stat",false],
  rollback_volume: ["POST","/v1/volumes/{volume}/rollback",true],
  list_volume_versions: ["GET","/v1/volumes/{volume}/versions",false],
  create_volume_version: ["POST","/v1/volumes/{volume}/versions",true],
  get_volume_version: ["GET","/v1/volumes/{volume}/versions/{version}",false],
  delete_volume_version: ["DELETE","/v1/volumes/{volume}/versions/{version}",false],
  list_webhooks: ["GET","/v1/webhooks",false],
  create_webhook: ["POST","/v1/webhooks",true],
  get_webhook: ["GET","/v1/webhooks/{webhook}",false],
  delete_webhook: ["DELETE","/v1/webhooks/{webhook}",false],
  update_webhook: ["PATCH","/v1/webhooks/{webhook}",true],
  list_deliveries: ["GET","/v1/webhooks/{webhook}/deliveries",false],
};
