// Calls to ringwayd, and what their errors mean to Kubernetes.

package main

import (
	"encoding/json"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The daemon answers by its own time-out, so this is only for one that has stopped.
const callTimeout = 2 * time.Minute

type params map[string]any

type daemon struct{ socket string }

// A refusal is an error that the daemon has answered with.
type refusal struct {
	Message string
	Data    struct{ Reason string }
}

// The reasons are listed in docs/rpc.md.
var codesByReason = map[string]codes.Code{
	"invalid":        codes.InvalidArgument,
	"not_found":      codes.NotFound,
	"exists":         codes.AlreadyExists,
	"in_use":         codes.FailedPrecondition,
	"vm_connected":   codes.FailedPrecondition,
	"no_space":       codes.ResourceExhausted,
	"quota_full":     codes.ResourceExhausted,
	"overcommit":     codes.ResourceExhausted,
	"busy":           codes.Aborted,
	"hung":           codes.Unavailable,
	"unsaved":        codes.Unavailable,
	"reserved":       codes.Unavailable,
	"stopping":       codes.Unavailable,
	"store_not_open": codes.Unavailable,
}

func (r *refusal) Error() string { return r.Message }

// GRPCStatus lets a handler return a refusal as it is.
func (r *refusal) GRPCStatus() *status.Status {
	if code, ok := codesByReason[r.Data.Reason]; ok {
		return status.New(code, r.Message)
	}
	return status.New(codes.Internal, r.Message)
}

func hasReason(err error, reason string) bool {
	var r *refusal
	return errors.As(err, &r) && r.Data.Reason == reason
}

// ask makes a call on a connection of its own, so that one slow call holds up no other.
func (d daemon) ask(method string, p params, result any) error {
	reply := struct {
		Result any
		Error  *refusal
	}{Result: result}
	conn, err := net.DialTimeout("unix", d.socket, callTimeout)
	if err == nil {
		defer conn.Close()
		conn.SetDeadline(time.Now().Add(callTimeout))
		err = json.NewEncoder(conn).Encode(params{"jsonrpc": "2.0", "id": 1, "method": method, "params": p})
	}
	if err == nil {
		err = json.NewDecoder(conn).Decode(&reply)
	}
	if err != nil {
		return status.Errorf(codes.Unavailable, "ringwayd does not answer %s: %v", method, err)
	}
	if reply.Error != nil {
		return reply.Error
	}
	return nil
}

// do makes a call whose result does not matter.
func (d daemon) do(method string, p params) error {
	return d.ask(method, p, nil)
}
