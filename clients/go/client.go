// Package sandlot is a thin layer over the generated stubs in sandlotv1: a connection that carries the token,
// and a watch that resumes.
package sandlot

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	pb "sandlot.dev/go/sandlotv1"
)

// Client has every call of every service.
type Client struct {
	pb.AgentServiceClient
	pb.EnvironmentServiceClient
	pb.ProjectServiceClient
	pb.SandboxServiceClient

	// RetryFor is how long Watch goes on trying after it has lost the server.
	RetryFor time.Duration

	conn *grpc.ClientConn
}

// Dial connects to HOST:PORT. The options must say how the connection is secured, as for grpc.Dial.
func Dial(address, token string, options ...grpc.DialOption) (*Client, error) {
	defaults := []grpc.DialOption{
		grpc.WithPerRPCCredentials(bearer(strings.TrimSpace(token))), // as read from a file, it ends a line
		// Without pings, a connection that died in silence would look like a quiet session.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second, Timeout: 20 * time.Second}),
	}
	conn, err := grpc.Dial(address, append(defaults, options...)...)
	if err != nil {
		return nil, err
	}
	return &Client{
		AgentServiceClient:       pb.NewAgentServiceClient(conn),
		EnvironmentServiceClient: pb.NewEnvironmentServiceClient(conn),
		ProjectServiceClient:     pb.NewProjectServiceClient(conn),
		SandboxServiceClient:     pb.NewSandboxServiceClient(conn),
		RetryFor:                 time.Minute,
		conn:                     conn,
	}, nil
}

// Close closes the connection. Turns go on without it.
func (c *Client) Close() error {
	return c.conn.Close()
}

// NewID makes an id for a session or a turn. A request that carries one is safe to send again.
func NewID() string {
	var random [12]byte
	if _, err := rand.Read(random[:]); err != nil {
		panic(err)
	}
	return hex.EncodeToString(random[:])
}

// Reason is the stable reason of one of the server's errors, such as "SESSION_NOT_FOUND", and else empty.
func Reason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.GetReason()
		}
	}
	return ""
}

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

func (bearer) RequireTransportSecurity() bool {
	return false
}
