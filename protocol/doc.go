// Package protocol holds every message that crosses a process boundary:
// agent-device's own wire format, the conversation between a relay and a host
// agent, and the admin API.
//
// A host's conversation, in order:
//
//  1. The host agent posts a [JoinRequest] with a join token and receives a
//     credential that is good for this one host.
//  2. It dials the calls tunnel and opens the control stream. It sends a
//     [HostMessage] with its whole state at once, and again on every change.
//  3. The relay sends a [RelayMessage] with every lease that the host should
//     have, at once and on every change. Neither side sends differences, so a
//     lost message is repaired by the next one.
//  4. The relay opens further streams on that tunnel for each [Call].
//  5. While it has a lease, the host also keeps the bulk tunnel open. Each of
//     its streams is opened by the relay and starts with a [BulkRequest].
//
// A host never asks for anything: it only receives what belongs to its leases.
package protocol
