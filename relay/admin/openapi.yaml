openapi: 3.0.3
info:
  title: device-relay admin API
  version: "1"
  description: |
    What the dashboard and the admin commands use. A viewer token may read; an admin token may also change.
    A listing is paged: pass `next` as `cursor` until it is absent. Times are UTC.
servers:
  - url: /api/v1
security:
  - bearer: []
  - cookie: []
paths:
  /openapi.yaml:
    get:
      operationId: getDescription
      summary: This file
      security: []
      responses:
        "200": {description: The description, content: {application/yaml: {}}}
  /session:
    post:
      operationId: signIn
      summary: Keep an admin or viewer token in an HttpOnly cookie
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, additionalProperties: false, required: [token], properties: {token: {type: string}}}
      responses:
        "200": {$ref: "#/components/responses/Identity"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: signOut
      summary: Drop the cookie
      security: []
      responses:
        "204": {description: Signed out}
        default: {$ref: "#/components/responses/Error"}
  /identity:
    get:
      operationId: getIdentity
      summary: The role and tenant of the token; a tenant's token may ask too
      parameters:
        - {name: tenant, in: query, description: The tenant whose platforms an admin or viewer wants, schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Identity"}
        default: {$ref: "#/components/responses/Error"}
  /status:
    get:
      operationId: getStatus
      summary: The pool at a glance
      responses:
        "200": {description: The status, content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}}
        default: {$ref: "#/components/responses/Error"}
  /hosts:
    get:
      operationId: listHosts
      summary: Hosts, by name
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
        - {name: state, in: query, schema: {$ref: "#/components/schemas/HostState"}}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Host"}}}
        default: {$ref: "#/components/responses/Error"}
  /hosts/{host}:
    parameters:
      - {name: host, in: path, required: true, description: A name or an id, schema: {type: string}}
    get:
      operationId: getHost
      summary: One host
      responses:
        "200": {$ref: "#/components/responses/Host"}
        default: {$ref: "#/components/responses/Error"}
    patch:
      operationId: changeHost
      summary: Drain, undrain, reserve or unreserve a host
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                drained: {type: boolean}
                reservedFor: {type: string, description: "A tenant, or empty for all"}
      responses:
        "200": {$ref: "#/components/responses/Host"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: removeHost
      summary: Remove a host for good, and end its leases
      responses:
        "204": {description: Removed}
        default: {$ref: "#/components/responses/Error"}
  /devices:
    get:
      operationId: listDevices
      summary: Devices by host, then each sort that ready hosts create on demand
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
        - {$ref: "#/components/parameters/host"}
        - {name: state, in: query, schema: {$ref: "#/components/schemas/DeviceState"}}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Device"}}}
        default: {$ref: "#/components/responses/Error"}
  /leases:
    get:
      operationId: listLeases
      summary: Leases that occupy a device, oldest first
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
        - {$ref: "#/components/parameters/tenant"}
        - {$ref: "#/components/parameters/host"}
        - {name: state, in: query, schema: {$ref: "#/components/schemas/LeaseState"}}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Lease"}}}
        default: {$ref: "#/components/responses/Error"}
  /leases/{id}:
    delete:
      operationId: releaseLease
      summary: End a lease, or a wait in the queue
      parameters:
        - {$ref: "#/components/parameters/id"}
      responses:
        "200":
          description: The lease has ended
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [id, released]
                properties:
                  id: {type: string}
                  released: {type: boolean, description: False if it had ended already}
        default: {$ref: "#/components/responses/Error"}
  /queue:
    get:
      operationId: listQueue
      summary: Requests that wait for a device, oldest first
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
        - {$ref: "#/components/parameters/tenant"}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Waiter"}}}
        default: {$ref: "#/components/responses/Error"}
  /tenants:
    get:
      operationId: listTenants
      summary: Tenants that have a token, a lease or a setting
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Tenant"}}}
        default: {$ref: "#/components/responses/Error"}
  /tenants/{name}:
    patch:
      operationId: changeTenant
      summary: Change the settings that the body has
      parameters:
        - {name: name, in: path, required: true, schema: {type: string}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                maxLeases: {type: integer, minimum: 0, maximum: 1000000, description: 0 is no limit}
                weight: {type: integer, minimum: 1, maximum: 1000}
                hosts: {$ref: "#/components/schemas/Labels"}
                longestLeaseMs: {type: integer, minimum: 0, description: "From a second to a year, or 0 for no limit"}
      responses:
        "200": {description: The tenant, content: {application/json: {schema: {$ref: "#/components/schemas/Tenant"}}}}
        default: {$ref: "#/components/responses/Error"}
  /tokens:
    get:
      operationId: listTokens
      summary: Tokens without their secrets, oldest first
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
        - {name: state, in: query, schema: {$ref: "#/components/schemas/TokenState"}}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Token"}}}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: createToken
      summary: Create a token, given one of tenant, anyTenant and role
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                tenant: {type: string}
                anyTenant: {type: boolean}
                role: {type: string, enum: [caller, host, admin, viewer]}
                ttlMs: {type: integer, description: "By default 90 days, or an hour for the role host"}
                note: {type: string}
      responses:
        "201": {description: The token with its secret, content: {application/json: {schema: {$ref: "#/components/schemas/Token"}}}}
        default: {$ref: "#/components/responses/Error"}
  /tokens/{id}:
    delete:
      operationId: revokeToken
      summary: Revoke a token, and end its requests and leases
      parameters:
        - {$ref: "#/components/parameters/id"}
      responses:
        "204": {description: Revoked}
        default: {$ref: "#/components/responses/Error"}
  /events:
    get:
      operationId: listEvents
      summary: History, newest first
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/q"}
        - {$ref: "#/components/parameters/kind"}
        - {$ref: "#/components/parameters/tenant"}
        - {$ref: "#/components/parameters/host"}
        - {$ref: "#/components/parameters/lease"}
        - {name: since, in: query, schema: {type: string, format: date-time}}
      responses:
        "200":
          description: A page, without a total
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Event"}}}
        default: {$ref: "#/components/responses/Error"}
  /events/stream:
    get:
      operationId: streamEvents
      summary: History as it happens
      description: |
        Server-sent events, each with the event's id and an Event as its data. The stream ends when the token
        is revoked or expires, or the replica stops. Resume on any replica with `after` or `Last-Event-ID`.
      parameters:
        - {name: after, in: query, description: An event's id; by default the newest, schema: {type: integer, minimum: 0}}
        - {name: Last-Event-ID, in: header, schema: {type: integer, minimum: 0}}
        - {$ref: "#/components/parameters/q"}
        - {$ref: "#/components/parameters/kind"}
        - {$ref: "#/components/parameters/tenant"}
        - {$ref: "#/components/parameters/host"}
        - {$ref: "#/components/parameters/lease"}
      responses:
        "200": {description: The stream, content: {text/event-stream: {}}}
        default: {$ref: "#/components/responses/Error"}
  /changes:
    get:
      operationId: streamChanges
      summary: A server-sent event whenever a listing may have changed, and every 10 s
      responses:
        "200": {description: The stream, content: {text/event-stream: {}}}
        default: {$ref: "#/components/responses/Error"}
  /usage:
    get:
      operationId: listUsage
      summary: Use by day and tenant
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
        - {$ref: "#/components/parameters/from"}
        - {$ref: "#/components/parameters/to"}
        - {$ref: "#/components/parameters/tenant"}
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Usage"}}}
        default: {$ref: "#/components/responses/Error"}
  /usage.csv:
    get:
      operationId: exportUsage
      summary: The same, whole, for a spreadsheet
      parameters:
        - {$ref: "#/components/parameters/from"}
        - {$ref: "#/components/parameters/to"}
        - {$ref: "#/components/parameters/tenant"}
      responses:
        "200": {description: CSV with a heading, content: {text/csv: {}}}
        default: {$ref: "#/components/responses/Error"}
  /activity:
    get:
      operationId: listActivity
      summary: The whole pool's use in the last 60 minutes, 48 hours or 30 days
      parameters:
        - {name: step, in: query, schema: {type: string, enum: [minute, hour, day], default: hour}}
      responses:
        "200":
          description: One page, oldest first
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Page"
                  - properties: {items: {type: array, items: {$ref: "#/components/schemas/Activity"}}}
        default: {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    cookie: {type: apiKey, in: cookie, name: device_relay_session}
  parameters:
    id: {name: id, in: path, required: true, description: The id in the listing, schema: {type: string}}
    limit: {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
    cursor: {name: cursor, in: query, schema: {type: string}}
    q: {name: q, in: query, description: Up to 16 words that an item must all hold, schema: {type: string, maxLength: 1024}}
    tenant: {name: tenant, in: query, schema: {type: string}}
    host: {name: host, in: query, description: A host's name, schema: {type: string}}
    lease: {name: lease, in: query, description: The id in the listing of leases, schema: {type: string}}
    kind: {name: kind, in: query, description: "A kind such as lease.ended, or its first word", schema: {type: string}}
    from: {name: from, in: query, description: The first day; by default so that there are 30, schema: {type: string, format: date}}
    to: {name: to, in: query, description: The last day; by default today, schema: {type: string, format: date}}
  responses:
    Host: {description: The host, content: {application/json: {schema: {$ref: "#/components/schemas/Host"}}}}
    Identity:
      description: Whose token it is
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            required: [role]
            properties:
              role: {type: string, enum: [caller, admin, viewer]}
              tenant: {type: string}
              platforms: {type: array, items: {type: string}, description: What the tenant could lease}
    Error:
      description: 400 for bad input, 401 or 403 for a refused token, 404 for an unknown name, 503 to try again
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            required: [ok, error, code, hint]
            properties:
              ok: {type: boolean, enum: [false]}
              error: {type: string}
              code: {type: string}
              reason: {type: string}
              hint: {type: string, description: What to do next}
              retriable: {type: boolean}
              requestId: {type: string, description: Also in the X-Request-Id header and in the logs}
  schemas:
    Page:
      type: object
      required: [items]
      properties:
        total: {type: integer, description: The matches on all pages; absent if none}
        next: {type: string, description: The cursor of the following page}
    Labels: {type: object, additionalProperties: {type: string}}
    Counts: {type: object, additionalProperties: {type: integer}, description: By state}
    HostState: {type: string, enum: [ready, draining, unhealthy, offline]}
    DeviceState: {type: string, enum: [free, leased, unavailable, on-demand]}
    LeaseState: {type: string, enum: [reserving, active, cleaning]}
    TokenState: {type: string, enum: [active, expired, revoked]}
    DeviceCounts:
      type: object
      description: Devices that could be leased at once. A host that creates devices counts as many as it has room for.
      additionalProperties: false
      required: [free, leased, unavailable]
      properties:
        free: {type: integer}
        leased: {type: integer}
        unavailable: {type: integer}
    Status:
      type: object
      additionalProperties: false
      required: [now, version, url, replicas, storeUp, hosts, leases, devices, waiting, longestWaitMs, troubled, attention]
      properties:
        now: {type: string, format: date-time}
        version: {type: string}
        url: {type: string}
        replicas: {type: integer}
        storeUp: {type: boolean}
        hosts: {$ref: "#/components/schemas/Counts"}
        leases: {$ref: "#/components/schemas/Counts"}
        devices: {$ref: "#/components/schemas/DeviceCounts"}
        waiting: {type: integer}
        longestWaitMs: {type: integer}
        troubled: {type: integer, description: Hosts that are not ready or have a lesser problem}
        attention: {type: array, items: {$ref: "#/components/schemas/Host"}, description: The worst few of those}
    Host:
      type: object
      additionalProperties: false
      required: [id, name, state, since, drained, devices, os, arch, version, agentDeviceVersion, labels, mixedTenants]
      properties:
        id: {type: string}
        name: {type: string}
        state: {$ref: "#/components/schemas/HostState"}
        reason: {type: string, description: "Explains the state, or on a ready host names a lesser problem"}
        since: {type: string, format: date-time, description: When it connected or went offline}
        drained: {type: boolean}
        reservedFor: {type: string}
        devices: {$ref: "#/components/schemas/DeviceCounts"}
        rttMs: {type: number}
        os: {type: string}
        arch: {type: string}
        version: {type: string}
        agentDeviceVersion: {type: string}
        labels: {$ref: "#/components/schemas/Labels"}
        mixedTenants: {type: boolean}
        replica: {type: string, description: The replica that holds its tunnel}
    Device:
      type: object
      additionalProperties: false
      required: [id, name, platform, kind, state, hosts]
      properties:
        id: {type: string}
        name: {type: string}
        platform: {type: string}
        kind: {type: string}
        osVersion: {type: string}
        apiLevel: {type: integer}
        state: {$ref: "#/components/schemas/DeviceState"}
        reason: {type: string}
        host: {type: string, description: Absent for a sort that several hosts offer}
        hosts: {type: integer}
        lease: {type: string}
        tenant: {type: string}
    Lease:
      type: object
      additionalProperties: false
      required: [id, state, tenant, run, token, host, device, deviceName, platform, queuedAt, ageMs]
      properties:
        id: {type: string, description: A handle for admins; the holder's lease id is never listed}
        state: {$ref: "#/components/schemas/LeaseState"}
        tenant: {type: string}
        run: {type: string}
        token: {type: string, description: The id of the token that asked}
        host: {type: string}
        device: {type: string}
        deviceName: {type: string}
        platform: {type: string}
        queuedAt: {type: string, format: date-time}
        grantedAt: {type: string, format: date-time}
        expiresAt: {type: string, format: date-time}
        ageMs: {type: integer}
        timeLeftMs: {type: integer}
        lastCommand: {type: string}
        takenOver: {type: boolean}
        reason: {type: string, description: "What a reserving lease waits for, or why a cleaning one ended"}
    Waiter:
      type: object
      additionalProperties: false
      required: [id, tenant, run, wants, why, queuedAt, waitedMs]
      properties:
        id: {type: string}
        tenant: {type: string}
        run: {type: string}
        wants: {type: string}
        why: {type: string}
        queuedAt: {type: string, format: date-time}
        waitedMs: {type: integer}
    Tenant:
      type: object
      additionalProperties: false
      required: [name, leases, waiting, maxLeases, weight, hosts, longestLeaseMs]
      properties:
        name: {type: string}
        leases: {type: integer}
        waiting: {type: integer}
        maxLeases: {type: integer}
        weight: {type: integer}
        hosts: {$ref: "#/components/schemas/Labels"}
        longestLeaseMs: {type: integer}
    Token:
      type: object
      additionalProperties: false
      required: [id, state, role, createdBy, createdAt, expiresAt]
      properties:
        id: {type: string}
        state: {$ref: "#/components/schemas/TokenState"}
        role: {type: string}
        tenant: {type: string}
        anyTenant: {type: boolean}
        job: {type: boolean, description: A workload got it in exchange for its own identity}
        note: {type: string}
        createdBy: {type: string}
        createdAt: {type: string, format: date-time}
        expiresAt: {type: string, format: date-time}
        token: {type: string, description: "The secret, only in the answer that creates it"}
    Event:
      type: object
      additionalProperties: false
      required: [id, at, kind]
      properties:
        id: {type: integer}
        at: {type: string, format: date-time}
        kind: {type: string}
        actor: {type: string}
        tenant: {type: string}
        run: {type: string}
        host: {type: string}
        device: {type: string}
        lease: {type: string}
        reason: {type: string}
        detail: {type: string}
        waitedMs: {type: integer}
        heldMs: {type: integer}
    Usage:
      type: object
      additionalProperties: false
      required: [day, tenant, leases, deviceMinutes, waitSeconds, longestWaitSeconds, unserved]
      properties:
        day: {type: string, format: date}
        tenant: {type: string}
        leases: {type: integer}
        deviceMinutes: {type: number}
        waitSeconds: {type: number, description: "The waits that ended that day, granted or not"}
        longestWaitSeconds: {type: number}
        unserved: {type: integer, description: Requests that left the queue without a device}
    Activity:
      type: object
      additionalProperties: false
      required: [start, devicesInUse, leases, meanWaitSeconds, longestWaitSeconds]
      properties:
        start: {type: string, format: date-time}
        devicesInUse: {type: number, description: A mean over the period}
        leases: {type: integer}
        meanWaitSeconds: {type: number}
        longestWaitSeconds: {type: number}
